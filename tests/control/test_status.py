"""A job's status joins its record with the scheduler's view."""

import json

from ckptorch.record import events as e
from support.journals import long_past, make_job


def test_a_lost_job_is_not_shown_as_running(user):
    make_job(user.job_dir(), [e.Submitted(None, "ticket"), e.Began("node7", None)])
    status = user.status()
    assert (status["state"], status["next_command"]) == ("paused", "ckptorch resume job")


def test_advice_never_names_a_namesake_in_the_current_folder(user):
    far = user.dir / "far" / ".ckptorch" / "job"
    make_job(far, [*long_past(1, None), e.Ended("failed", "Oops.", 1)])
    assert user.status(far)["next_command"] == "ckptorch logs job --stderr"
    make_job(user.job_dir(), [])
    assert user.status(far)["next_command"] == f"ckptorch logs {far} --stderr"
    (user.dir / "far" / "job.yaml").write_text("command: [./fit]\nworkdir: /")
    advice = user("submit", "far/job.yaml", status=2).stderr
    assert f"ckptorch resume {far}`" in advice and advice.endswith(f"ckptorch rm {far}\n")


def test_many_jobs_take_one_query(user):
    for number in range(40):
        make_job(user.job_dir(f"job{number}"), long_past(1, "slurm", str(number + 1)))
    (user.root / "squeue").write_text(f"#!/bin/sh\necho >> {user.root}/queries\n")
    (user.root / "squeue").chmod(0o755)
    found = json.loads(user("status", "--json", env=user.env | {"PATH": str(user.root)}).stdout)
    assert [each["state"] for each in found] == ["paused"] * 40
    assert (user.root / "queries").read_text() == "\n"
