"""Ways to run and stop a Stan fit, and to read what it writes."""

import csv
import signal
import subprocess
from pathlib import Path

from support.jobs import program, wait_for
from support.needs import CMDSTAN_PREFIX


def run_plainly(command, directory):
    directory.mkdir(exist_ok=True)
    subprocess.run(command, cwd=directory, check=True, capture_output=True)
    return directory


def run_with_stops(user, command, stops, chains=1):
    """Run a job to its end. Each allocation but the last ends after a given number of rows."""
    job = write_gated_job(user, command)
    for rows in stops:
        run_until_stop(user, job, rows, chains)
    user.allow(10**9)
    user("run", job)


def write_gated_job(user, command, **keys):
    keys = {"engine": "stan", "checkpoint": {"every": "never"}, **keys}
    return user.write_job([*program("stan_gate"), *command], **keys)


def run_until_gate(user, job, rows, chains=1):
    """The supervisor, once every chain waits."""
    user.allow(rows)
    expected = user.stdout().count("gate is shut") + chains
    run = user.start("run", job)
    wait_for(lambda: user.stdout().count("gate is shut") >= expected or run.poll() is not None)
    assert run.poll() is None, user.log()
    return run


def run_until_stop(user, job, rows, chains=1):
    run = run_until_gate(user, job, rows, chains)
    run.send_signal(signal.SIGINT)
    assert run.wait() == 75, user.log()


def segments(user):
    """The arguments of each CmdStan process so far, as it printed them."""
    return [
        dict(line.split()[:3:2] for line in text.splitlines() if len(line.split(" = ")) == 2)
        for text in user.stdout().split("method = sample")[1:]
    ]


class StanCsv:
    def __init__(self, path):
        self.lines = Path(path).read_text().splitlines()
        names, *self.rows = (line for line in self.lines if not line.startswith("#"))
        self.names = names.split(",")
        start = self.lines.index(names)
        self.header = [line for line in self.lines[: start + 1] if "start_datetime" not in line]
        self.comments = [line for line in self.lines[start:] if line.startswith("#")]

    def column(self, name):
        index = self.names.index(name)
        return [float(row.split(",")[index]) for row in self.rows]


def stansummary(paths):
    """CmdStan's own statistics, by variable."""
    table = Path(paths[0]).with_suffix(".summary")
    tool = CMDSTAN_PREFIX / "bin" / "cmdstan" / "bin" / "stansummary"
    # It hangs on a complex parameter (2.39), also in CmdStan's own files.
    copies = [Path(path).with_suffix(".real") for path in paths]
    for path, copy in zip(paths, copies, strict=True):
        copy.write_text(Path(path).read_text().replace("z.real,z.imag", "z_real,z_imag"))
    subprocess.run([tool, "-s", "8", "-c", table, *copies], check=True, capture_output=True)
    rows = csv.DictReader(line for line in table.read_text().splitlines() if line[:1] != "#")
    summary = {row.pop("name"): {key: float(value) for key, value in row.items()} for row in rows}
    for path in (table, *copies):
        path.unlink()
    return summary
