"""Job files as people type and save them."""

from operator import attrgetter

import pytest

from ckptorch.jobfile.load import load_job
from ckptorch.spec.model import Array, JobSpec
from ckptorch_slurm.options import SlurmOptions


def test_only_the_command_is_required(load, tmp_path):
    job = load("command: true")
    assert job == JobSpec(name="fit", command="true", workdir=str(tmp_path), options=job.options)
    assert SlurmOptions.of(job) == SlurmOptions()


def test_yaml_never_guesses(load):
    words = ("no", "010", "1.10", "4:00:00", "null", "~", "1e3", "0x1F", "2024-01-02", "1_000")
    env = {f"V{index}": word for index, word in enumerate(words)} | {"NO": "", "on": "off"}
    lines = "".join(f"  {name}: {value}\n" for name, value in env.items())
    job = load(f"name: 007\ncommand: [echo, {', '.join(words)}]\nenv:\n{lines}")
    assert (job.name, job.command, job.env) == ("007", ("echo", *words), env)


@pytest.mark.parametrize(
    ("text", "field", "value"),
    [
        ("walltime: 4:00:00", "walltime_s", 14400),
        ("walltime: 010", "walltime_s", 600),
        ("walltime: UNLIMITED", "walltime_s", None),
        ("name: Année 2", "name", "Année 2"),
        ("name: n°\xa02 👨\u200d🔧", "name", "n° 2 👨\u200d🔧"),
        ("env:\n\xa0\xa0A:\xa0b\xa0c", "env", {"A": "b\xa0c"}),
        ("engine: CRIU", "engine", "criu"),
        ("setup: a\n  b", "setup", "a b"),
        ("setup:\n  a &&\n  b\n  --c\n    d", "setup", "a && b --c d"),
        ("setup:\n- a\n  b", "setup", "a b"),
        ("setup: >\n  a \\\n    --b", "setup", "a \\\n  --b"),
        ("signal: {resume: [a,-b,1]}", "signal.resume", ("a", "-b", "1")),
        ("env: {A: $A, MYPATH: $HOME}", "env", {"A": "$A", "MYPATH": "$HOME"}),
        ("setup: [module purge, module load R]", "setup", "module purge\nmodule load R"),
        ("setup: echo hi  # it's fine", "setup", "echo hi"),
        ("resources: {memory: 512}", "resources.memory_bytes", 2**29),
        ("resources: {cpus: '010'}", "resources.cpus", 10),
        ("resources:", "resources.cpus", None),
        ("checkpoint: {every: off}", "checkpoint.every_s", "never"),
        ("checkpoint.every: 5 min", "checkpoint.every_s", 300),
        ("checkpoint: {rehearse: Yes}", "checkpoint.rehearse", "always"),
        ("checkpoint: {ignore: '*.log'}", "checkpoint.ignore", ("*.log",)),
        ("limits: {total_time: 2w}", "limits.total_time_s", 14 * 86400),
        ("slurm: {time_min: 30}", "slurm.time_min_s", 1800),
        ("slurm: {account: 0123}", "slurm.account", "0123"),
        ("slurm: {partition: [a, b]}", "slurm.partition", "a,b"),
        ("slurm:\n  partition: a, b", "slurm.partition", "a,b"),
        ("slurm: {options: -C x --comment 'a b'}", "slurm.options", ("-Cx", "--comment=a b")),
        ("slurm: {options: [--comment=a b, -N, 1]}", "slurm.options", ("--comment=a b", "-N1")),
        ("slurm: {options: [--gres gpu:1, -O]}", "slurm.options", ("--gres=gpu:1", "-O")),
        ("slurm:\n  options: |\n    #SBATCH --nice=5\n", "slurm.options", ("--nice=5",)),
        ("htcondor: {transfer: no}", "htcondor.transfer", False),
        ("htcondor: {options: {MY.Big: true}}", "htcondor.options", {"MY.Big": "true"}),
        ("signal: {send: sigterm}", "signal.send", "TERM"),
        ("signal: {send: 2}", "signal.send", "INT"),
        ("signal: {resume: [a, b]}", "signal.resume", ("a", "b")),
        ("hooks: {failed: &tell ./mail, completed: *tell}", "hooks.completed", "./mail"),
        ("env: {<<: {A: 1, B: 2}, B: 3}", "env", {"A": "1", "B": "3"}),
        ("array: 1-3%2", "array", Array((1, 2, 3), 2)),
        ("array: 5, 1,3", "array", Array((1, 3, 5))),
        ("array: [0-8:4, 9]", "array", Array((0, 4, 8, 9))),
        ("workers: null", "command", "x"),
        ("---\n", "command", "x"),
    ],
)
def test_spellings(load, text, field, value):
    assert attrgetter(field)(load(f"command: x\n{text}")) == value


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"])
def test_ways_of_saving(load, encoding, newline):
    job = load("name: été\ncommand: |\n  a\n\n  b\n".replace("\n", newline).encode(encoding))
    assert (job.name, job.command) == ("été", "a\n\nb\n")


def test_a_legacy_encoding_matters_only_in_values(load, refusal):
    assert load("# été\ncommand: x".encode("cp1252")).command == "x"
    assert "fit.yaml:2:" in refusal("command: x\nname: été".encode("cp1252"))


def test_paths(load, tmp_path, monkeypatch):
    monkeypatch.setenv("SCRATCH", "/big")
    (tmp_path / "mes données").mkdir()
    job = load("command: x\nworkdir: mes données/\ncheckpoint:\n  dir: ${SCRATCH}/$$a")
    assert (job.workdir, job.checkpoint.dir) == (f"{tmp_path}/mes données", "/big/$a")
    job = load("command: [~/model, ~/a]\nworkdir: ~\ncheckpoint: {dir: saves}")
    assert (job.workdir, job.checkpoint.dir) == (f"{tmp_path}/home", f"{tmp_path}/saves")
    assert job.command == (f"{tmp_path}/home/model", "~/a")


def test_the_default_name_is_made_valid(tmp_path):
    (tmp_path / ".fit.v2.yaml").write_text("command: x")
    assert load_job(tmp_path / ".fit.v2.yaml").name == "fit.v2"


@pytest.mark.parametrize(
    ("text", "line", "advice"),
    [
        ("waltime: 4h", 2, "Did you mean 'walltime'?"),
        ("Walltime: 4h", 2, "Did you mean 'walltime'?"),
        ("mem: 4G", 2, "indented under `resources:`"),
        ("checkpoint:\n  keep: 2\n  evry: 1m", 4, "Did you mean 'every'?"),
        ("slurm:\n  walltime: 1h", 3, "not indented"),
        ("slurm: {partition: a,b}", 2, "holds a comma in quotes"),
        ("resources: {cpus:4}", 2, "space after the colon"),
        ("walltime:4h\nname: a", 2, "space after the colon"),
        ("checkpoint: 5m", 2, "checkpoint: {every: ...}"),
        ("\ncommand: y", 3, "repeated (first at fit.yaml:1)"),
        ("env:\n  A: 1\n  A: 2", 4, "repeated"),
        ("limits: {retries: 1}\nlimits.retries: 2", 3, "set twice"),
        ("env:\n\tA: 1", 3, "Use spaces"),
        ("env: [A=1]", 2, "env: {NAME: ...}"),
        ("env: {DEVICES: 0,1}", 2, "holds a comma in quotes"),
        ("env: {A: [1]}", 2, "put it in quotes"),
        ('env: {A: "\\0"}', 2, "Remove it"),
        ("walltime: 0", 2, "or unlimited"),
        ("walltime: 4 hoours", 2, "1h30m"),
        ("checkpoint: {every: 30}", 2, "Write 30s, 30m or 30h"),
        ("checkpoint: {keep: 0}", 2, "1 to"),
        ("checkpoint: {rehearse: allways}", 2, "Did you mean 'always'?"),
        ("checkpoint: {files: [*.csv]}", 2, "single quotes"),
        ("checkpoint: {dir: $NOT_SET_ANYWHERE/a}", 2, "$NOT_SET_ANYWHERE is not set"),
        ("walltime: 1m\ncheckpoint: {margin: 60s}", 3, "Shorten it"),
        ("walltime: 1h\nslurm: {time_min: 61}", 3, "Shorten it"),
        ("resources: {cpus: 1.5}", 2, "whole number"),
        ("resources: {memory: 8589934592}", 2, "a bare number is MiB"),
        ("workdir: missing", 2, "Create it"),
        ("name: ../up", 2, "Try 'up'"),
        ("name: -rf", 2, "Try 'rf'"),
        ('name: "a\\nb"', 2, "Try 'a-b'"),
        ("name: " + "é" * 65, 2, "longer than 128 bytes"),
        ("array: 5-1", 2, "LOW-HIGH"),
        ("array: 1-5%0", 2, "1-100%10"),
        ("array: 0-999999999", 2, "Split it"),
        ("signal: {send: KILL}", 2, "no program can catch"),
        ("signal: {send: USER1}", 2, "Did you mean 'usr1'?"),
        ("slurm: {options: [exclusive]}", 2, "--constraint=avx2"),
        ('slurm: {options: ["--comment=a\\nb"]}', 2, "line break"),
        ("workers: {count: 4, recovery: all}", 2, "worker, group"),
        ("workers: {count: 2, nodes: 3}", 2, "more than there are workers"),
        ("workers: {count: 2, nodes: 2, spare: 1}", 2, "`recovery: group`"),
        ("workers: {count: 2, recovery: group, spare: 1}", 2, "several nodes"),
        ("setup: echo a: b", 2, "single quotes"),
        ("setup: 'open\nname: a\n\n", 2, "Close the quote"),
        ("setup: echo a \\\n  b", 2, "`|`"),
        ('setup: echo "run #3"', 2, "`|`"),
        ("setup:\n  module load R\n  source env", 3, "join these lines"),
        ("setup: module load R\n       source env", 2, "join these lines"),
        ("setup: >\n  a \\\n  --b", 2, "keep the backslash"),
        ("setup: >\n  a\n    --b", 2, "Indent all alike"),
        ("signal: {resume: [a, --gpus=0,1]}", 2, "comma after '--gpus=0'"),
        ("signal: {resume: [a, --gpus, 0,1]}", 2, "comma after '0'"),
        ("env:\n  PATH: /opt/bin:$PATH", 3, "setup: export PATH=/opt/bin:$PATH"),
        ("engine: crui", 2, "criu"),
        ("scheduler: slrum", 2, "slurm"),
        ("checkpoint: {every: 0}", 2, "or never"),
        ("setup: !!python/name:os.getcwd ''", 2, "tag"),
        ("```", 2, "Markdown"),
        ("name: a\x1b", 2, "U+001B"),
        ("---\ncommand: y", 3, "its own file"),
    ],
)
def test_mistakes_get_a_line_and_a_way_out(refusal, text, line, advice):
    message = refusal(f"command: x\n{text}")
    assert message.startswith(f"fit.yaml:{line}: ")
    assert advice in message


@pytest.mark.parametrize("text", ["", "# empty", "name: a", "command:", "command:x", "- a"])
def test_no_command(refusal, text):
    assert "command: python train.py" in refusal(text)


@pytest.mark.parametrize("program", ["python train.py", "python src/train.py", "SEED=1"])
def test_a_shell_line_is_no_item_of_a_list(refusal, program):
    assert refusal(f"command:\n  - {program}\n  - a").startswith("fit.yaml:1: command: no shell")


def test_a_programs_path_may_hold_spaces(load, tmp_path):
    (tmp_path / "my model").touch()
    for program in ("my model", "/on the nodes/model"):
        assert load(f"command: [{program}]").command == (program,)


def test_oversized_input_is_refused(refusal):
    assert "larger than 1 MiB" in refusal("command: x\n" + "#" * 2**20)
    assert "longer than 100 KiB" in refusal("command: " + "x" * 2**17)
    assert "nested more than" in refusal("command: " + "[" * 100_000)
    levels = [f"a{n}: &a{n} [{', '.join([f'*a{n - 1}'] * 9)}]" for n in range(1, 12)]
    assert "aliases" in refusal("\n".join(["a0: &a0 x", *levels]))
    assert "aliases" in refusal(f"command: [&a {'x' * 2000}{', *a' * 1000}]")
    assert "alias" in refusal("command: &a [*a]")
