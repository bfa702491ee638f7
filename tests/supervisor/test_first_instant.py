"""A pause or a deadline may come before the command has begun."""

import os

import pytest

from ckptorch.files.tracking import Mailbox
from ckptorch.record.jobdir import JobDirectory
from ckptorch.runtime import environment, selection
from ckptorch.runtime.execution import execute
from ckptorch.runtime.manifest import read_manifest
from ckptorch.spec.model import JobSpec
from support.jobs import wait_for


@pytest.mark.needs("criu")
def test_checkpoint_from_before_the_streams_are_opened_is_restored(tmp_path, monkeypatch):
    spec = JobSpec("job", "echo ran; exit 7", str(tmp_path), engine="criu")
    job = JobDirectory.create(tmp_path / "job", spec)
    means = selection.choose(spec, environment.prepare(spec)).means
    with monkeypatch.context() as patch:
        patch.setattr(Mailbox, "_serve", lambda _: None)  # The launcher waits to open stdout.
        with execute(job, means) as execution:
            execution.start()
            wait_for(lambda: os.listdir(execution.scratch.mailbox))
            execution.save(1, stay_frozen=lambda: True)
            manifest = read_manifest(execution.store, 1)
    with execute(job, means, manifest) as execution:
        execution.restore()
        assert wait_for(execution.poll) == 7
    assert job.stdout.read_text() == "ran\n"
