"""Drives the engine directly, to strike at a moment that a user could hit only by chance."""

import psutil
import pytest

from ckptorch.errors import EngineError
from ckptorch.record.jobdir import JobDirectory
from ckptorch.runtime import environment, selection
from ckptorch.runtime.execution import execute
from ckptorch.spec.model import CheckpointPolicy, JobSpec
from support.jobs import wait_for

pytestmark = pytest.mark.needs("dmtcp")


@pytest.fixture
def frozen(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    command = ("/bin/sh", "-c", "sleep 600 & sleep 600; wait")
    policy = CheckpointPolicy(scratch=str(tmp_path))
    spec = JobSpec("job", command, str(tmp_path), engine="dmtcp", checkpoint=policy)
    means = selection.choose(spec, environment.prepare(spec), []).means
    with execute(JobDirectory.create(tmp_path / "job", spec), means) as execution:
        execution.start()
        wait_for(
            lambda: sum(each.cmdline()[:1] == ["sleep"] for each in execution.processes()) == 2
        )
        execution.save(1, stay_frozen=lambda: True)
        yield execution


def test_a_death_during_a_save_ends_the_attempt(frozen):
    victim = frozen.processes()[-1]
    victim.kill()
    wait_for(lambda: victim.status() == psutil.STATUS_ZOMBIE and victim.num_threads() == 1)
    frozen.thaw()
    with pytest.raises(EngineError, match="killed during"):
        frozen.poll()


def test_a_save_without_a_death_does_not(frozen):
    frozen.thaw()
    assert frozen.poll() is None
    assert frozen.save(2).processes == 4
