"""Runs `ckptorch check` on many kinds of program.

It prints the table of docs/getting-started/compatibility.md.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from rig import ENGINES, PROGRAMS, User

EXAMPLES = Path(__file__).resolve().parents[1] / "examples"
_STEPS = "for step in range(40):\n    time.sleep(0.1)\n    print(step, {}, flush=True)"
_C = (
    "#include <stdio.h>\n#include <unistd.h>\n"
    'int main() { for (int n = 0; n < 40; n++) usleep(100000), dprintf(1, "%d\\n", n); }'
)
_GO = (
    'package main\nimport ("fmt"; "time")\n'
    "func main() { for n := 0; n < 40; n++ { time.Sleep(1e8); fmt.Println(n) } }"
)


def python(setup: str, step: str) -> list[str]:
    return [sys.executable, "-c", f"import os, time\n{setup}\n{_STEPS.format(step)}"]


def pool(method: str) -> list[str]:
    setup = f"import multiprocessing as m; pool = m.get_context('{method}').Pool(2)"
    return python(setup, "sum(pool.map(abs, range(step)))")


def compiled(user: User, name: str, source: str, *build: str) -> list[str] | None:
    if not shutil.which(build[0]):
        return None
    (user.dir / name).write_text(source)
    subprocess.run([*build, "-o", "program", name], cwd=user.dir, check=True)
    return ["./program"]


def cmdstan(_: User) -> str:
    source = EXAMPLES / "cmdstan/eight_schools.stan"
    model = subprocess.check_output([EXAMPLES.parent / "scripts/stan-model", source], text=True)
    arguments = (
        f"num_warmup=150000 num_samples=150000 thin=100 data file={source.with_suffix('.json')}"
    )
    fit = f"{model.strip()} sample {arguments} random seed=1"
    return f"{fit} >/dev/null; grep -v '^#' output.csv; rm output.csv"  # Comments hold times.


KINDS = {
    "shell pipeline": lambda _: "for n in $(seq 40); do sleep 0.1; echo $n; done | tee log | cat",
    "C": lambda user: compiled(user, "a.c", _C, "gcc"),
    "C, statically linked": lambda user: compiled(user, "a.c", _C, "gcc", "-static"),
    "Go": lambda user: compiled(user, "a.go", _GO, "go", "build"),
    "Python with SQLite, mapped files and a child": lambda _: (
        f"head -c 4096 /dev/zero >given.bin; {sys.executable} {PROGRAMS}/scribe.py 6000 && rm birth"
    ),
    "NumPy with threads": lambda _: python("import numpy; a = numpy.eye(500)", "(a @ a).sum()"),
    "multiprocessing, fork": lambda _: pool("fork"),
    "multiprocessing, spawn": lambda _: pool("spawn"),
    "a TCP connection to itself": lambda _: python(
        "import socket as s; server = s.create_server(('127.0.0.1', 0))\n"
        "a, b = s.create_connection(server.getsockname()), server.accept()[0]",
        "a.send(b'x'), b.recv(1)",
    ),
    "R": lambda _: ["Rscript", EXAMPLES / "r/bootstrap.R", 10000],
    "CmdStan": cmdstan,
    "XGBoost with threads": lambda _: [sys.executable, EXAMPLES / "xgboost/boost.py", 600],
    "PyTorch": lambda user: [sys.executable, EXAMPLES / "sweep-pytorch/train.py", 10],
    "PyTorch with DataLoader workers": lambda _: [
        sys.executable,
        EXAMPLES / "pytorch/train.py",
        25,
    ],
}


def check(kind: str) -> list[str]:
    with tempfile.TemporaryDirectory(prefix="compatibility-") as root:
        user = User(Path(root))
        if not (command := KINDS[kind](user)):
            return ["not tried"] * len(ENGINES)
        (user.dir / "params.json").write_text("{}")
        file = user.write_job(command, env={"CKPTORCH_PARAMS": "params.json"})
        done = user("check", file, "--cycles=5", "--time=2m", "--json", status=None)
    if not done.stdout:
        return [done.stderr.splitlines()[-1]] * len(ENGINES)
    found = {each["engine"]: each for each in json.loads(done.stdout)["engines"]}
    for each in found.values():
        if each["verdict"] != "identical":
            print(f"{kind}, {each['engine']}: {each['reason']}", file=sys.stderr)
    return [f"{found[name]['verdict']} ({found[name]['cycles']})" for name in ENGINES]


def main() -> None:
    kinds = [kind for kind in KINDS if any(word in kind for word in sys.argv[1:] or [""])]
    print(f"| program | {' | '.join(ENGINES)} |\n| --- |{' --- |' * len(ENGINES)}")
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as threads:
        for kind, cells in zip(kinds, threads.map(check, kinds), strict=True):
            print(f"| {kind} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
