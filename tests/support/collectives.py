"""A group on several nodes of a `NetworkedSlurmCluster`, and ways to disturb it."""

from contextlib import suppress

import psutil

from ckptorch.jobfile.load import load_job
from ckptorch.record.jobdir import JobDirectory
from support import workers
from support.jobs import program

STEPS = 9


def submit_ring(user, count=4, nodes=2, spare=0, **keys):
    crew = {"count": count, "nodes": nodes, "recovery": "group", "spare": spare}
    user.submit(program("ring", STEPS), workers=crew, **keys)
    advance(user, 1, count)


def advance(user, step, count=4):
    user.allow(step)
    workers.wait_for_all(user, f"step {step}", count)


def finish_ring(user, count=4):
    """Let it end, check it against an uninterrupted run, and return its status."""
    user.allow(STEPS)
    status = user.wait()
    assert status["state"] == "completed", user.log()
    values, history = list(range(1, count + 1)), []
    for _ in range(STEPS):
        history.append(values := [value + sum(values) for value in values])
    for rank, own in enumerate(zip(*history, strict=True)):
        printed = "".join(f"step {step} {value}\n" for step, value in enumerate(own, 1))
        assert workers.log(user, rank) == printed
        assert (user.dir / f"rank-{rank}.txt").read_text().split() == list(map(str, own))
    return status


def hosts(user):
    """The node of each part, at the last launch."""
    return list(user.events("placed")[-1]["hosts"].values())


def cut(user):
    """Make a cut, and wait until every node has its copy."""
    user("checkpoint", "job")
    parts = user.events("saved")[-1]["members"].values()
    for host, number in zip(hosts(user), parts, strict=True):
        pattern = f"*-copy-*/{number:08}.manifest"
        user.until(lambda h=host, p=pattern: any(user.cluster.disk(h).glob(p)), "a local copy")


def recover_from(user, fault):
    """Returns the recovery's event."""
    earlier = len(user.events("recovered"))
    fault()
    user.wait_for_events("recovered", earlier + 1)
    return user.events("recovered")[-1]


def requeue_onto(user, *nodes):
    """Give the job SLURM's warning of the time limit, and wait until these nodes run it."""
    restores = len(user.events("restored"))
    user.cluster.only_on(*nodes)
    user.cluster.run("scancel", "--batch", "--signal=USR1", user.id())
    user.wait_for_events("restored", restores + 1)


def part_process(user, part, module):
    """The part's supervisor, for `group.part`, or its `network.switch`."""
    for process in user.processes():
        with suppress(psutil.Error):
            words = " ".join(process.cmdline())
            own = process if module == "group.part" else process.parent()
            is_it = process.name().startswith("python") and f"ckptorch.{module} " in words
            if is_it and f"/part-{part} " in " ".join(own.cmdline()):
                return process
    return None


def lose_node_during_a_cut(user, part):
    """The other parts are frozen and wait for this one, whose node is then switched off."""
    saves, switch = len(user.events("saved")), part_process(user, part, "network.switch")
    bystander = workers.process_of(user, 0)
    switch.suspend()  # Its part cannot begin to save.
    asking = user.start("checkpoint", "job")
    user.until(lambda: bystander.status() == psutil.STATUS_TRACING_STOP, "a freeze")
    user.cluster.power_off(hosts(user)[part])
    assert asking.wait() == 70
    assert len(user.events("saved")) == saves


def submit_on_one_node(user, command, *options, count=4, leader=None, **keys):
    """A group of two parts that share this machine, as after `resume --set workers.nodes=1`."""
    crew = {"count": count, "nodes": 2, "recovery": "group", "leader": leader}
    keys["checkpoint"] = {"every": "never", **keys.get("checkpoint", {})}
    spec = load_job(user.dir / user.write_job(command, workers=crew, **keys))
    JobDirectory.create(user.job_dir(), spec)
    user.allow(1)
    user("resume", "job", "--set=workers.nodes=1", *options)
