"""`ckptorch doctor` tries the engines for real."""

import json
import os

import pytest


@pytest.mark.needs("criu")
def test_doctor_really_tries_the_engines(user):
    report = json.loads(user("doctor", "--json").stdout)
    assert (report["ok"], report["engine"], report["scheduler"]) == (True, "criu", "local")
    user.lose_namespaces()
    user.env["XDG_CACHE_HOME"] = str(user.root)
    criu = json.loads(user("doctor", "--json", status=None).stdout)["findings"][0]
    assert (criu["ok"], "namespaces" in criu["message"]) == (False, True)


@pytest.mark.needs("criu")
def test_doctor_carries_a_job_across_allocations_and_leaves_nothing(user):
    done = user("doctor", "--on-node", "--set=walltime=3s", "--set=engine=criu")
    assert "requeued and restored to the right output" in done.stdout
    assert not os.listdir(user.dir)
