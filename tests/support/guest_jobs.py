"""A job on the cluster of virtual machines. The fixture `job` is one, in a folder of its own.

    job.submit("ledger 6", on=n1, resources={"memory": "200M"})
    job.step_to(2)
    job.ckptorch("pause job", on=n1)
    job.assert_same_as_uninterrupted("ledger 6")

`ledger` is tests/cluster/programs/ledger.c. Every `ckptorch` command costs seconds in a guest, so
wait for a job with `events` and `read`, which look at the NFS server's own disk.
"""

import json
import os
import shlex
from contextlib import suppress

import pytest


class GuestJob:
    def __init__(self, cluster, folder):
        self.cluster = cluster
        self.dir = f"/home/tester/{folder}"
        cluster.head.run(f"mkdir {self.dir}")
        self.allow(1)

    def run(self, script, *, on=None, **options):
        """Run a script in the job's folder, by default on the head."""
        return (on or self.cluster.head).run(f"cd {self.dir}\n{script}", **options)

    def ckptorch(self, arguments, *, on=None, **options):
        done = self.run(f"ckptorch {arguments}", on=on, **options)
        assert "Traceback" not in done.stderr, done.stderr
        return done

    def write(self, name, text):
        self.run(f"printf %s {shlex.quote(text)} > {name}.new; mv {name}.new {name}")

    def read(self, name):
        return self.cluster.head.read(os.path.join(self.dir, name))

    def write_job(self, command, **keys):
        keys = {"command": command, "scheduler": "slurm", "engine": "criu", **keys}
        keys["checkpoint"] = {"every": "never", "rehearse": "never", **keys.get("checkpoint", {})}
        self.write("job.yaml", json.dumps(keys))

    def submit(self, command, *, on, **keys):
        """Submit from the head, with `on` as the only node that takes jobs."""
        self.write_job(command, **keys)
        self.only_on(on)
        self.ckptorch("submit job.yaml")

    def only_on(self, *nodes):
        """From now on, SLURM starts jobs only on these nodes."""
        names = ",".join(node.name for node in nodes)
        self.cluster.head.run(f"scontrol update PartitionName=normal Nodes={names}", user="root")

    def allow(self, steps):
        self.write("gate", str(steps))

    def step_to(self, steps):
        self.allow(steps)
        self.until(lambda: f"step {steps}:" in self.stdout(), f"step {steps}")

    def move_to(self, node):
        """Give the job SLURM's warning of the time limit, and wait until `node` has restored it."""
        restores = len(self.events("restored"))
        self.only_on(node)
        self.run("scancel --user tester --batch --signal USR1")
        self.wait_for_events("restored", restores + 1)

    def request_checkpoint(self):
        """What `ckptorch checkpoint` does, without its cost and without waiting."""
        requests = ".ckptorch/job/requests"
        self.run(f"mkdir -p {requests}; touch {requests}/checkpoint-{os.urandom(6).hex()}")

    def stdout(self):
        return self.read(".ckptorch/job/stdout")

    def status(self, on=None):
        return json.loads(self.ckptorch("status job --json", on=on).stdout)

    def events(self, *kinds):
        """The journal's events of these kinds."""
        found = []
        for line in self.read(".ckptorch/job/journal.log").splitlines():
            with suppress(ValueError):
                found.append(json.loads(line[9:]))
        return [event for event in found if event["event"] in kinds]

    def wait_for_events(self, kind, count=1):
        self.until(lambda: len(self.events(kind)) >= count, f"{count} x {kind}")

    def until(self, condition, what):
        """Wait for a condition, but not beyond the job's failure."""
        polls = 0

        def holds():
            nonlocal polls
            polls += 1
            if not (result := condition()) and polls % 5 == 0:
                assert not (ends := self._final_ends()) or condition(), f"{ends} before {what}"
            return result

        try:
            return self.cluster.wait_until(holds, what)
        except AssertionError as error:
            pytest.fail(f"{error}\n{self.log()}", pytrace=False)

    def log(self):
        logs = (
            ".ckptorch/job/ckptorch.log .ckptorch/job/std* .ckptorch/job/*.out /var/log/slurm.log"
        )
        logs += " .ckptorch/job/workers/part-*/ckptorch.log"
        return self.run(f"tail -n 25 {logs}; squeue; sinfo", check=False, user="root").stdout

    def assert_same_as_uninterrupted(self, command):
        """Let the job end. Its status, output and *.txt files must be those of a plain run."""
        self.allow(10**6)
        end = self.until(self._final_ends, "the job's end")[-1]
        plain = self.run(f"mkdir plain; cp gate plain; cd plain; {command}", check=False)
        assert (end["exit_code"], self.stdout()) == (plain.returncode, plain.stdout), self.log()
        files = "tail -v -c +1 *.txt"
        assert self.run(files).stdout == self.run(f"cd plain; {files}").stdout, self.log()

    def _final_ends(self):
        last = self.events("submitted", "ended")[-1:]
        return [event for event in last if event.get("phase") in ("completed", "failed")]

    def _clean_up(self):
        head = self.cluster.head
        head.run("scancel --user tester --signal KILL --full; scancel --user tester", check=False)
        self.cluster.wait_until(lambda: not head.run("squeue -h").stdout, "the queue was empty")
        head.run("scontrol update PartitionName=normal Nodes=ALL", user="root")
