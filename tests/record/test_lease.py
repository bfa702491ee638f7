"""Who may take a job over. tests/backends/htcondor runs the same rules over Chirp."""

import pytest

from ckptorch.base import durable
from ckptorch.base.processes import Identity
from ckptorch.errors import OwnedError
from ckptorch.record import lease
from ckptorch.record.lease import Lease, LeaseLostError, current_owner


def test_a_superseded_allocation_loses_the_lease_and_cannot_release_its_successor(tmp_path):
    first = Lease(tmp_path, "allocation").__enter__()
    with pytest.raises(OwnedError):
        Lease(tmp_path, "control").__enter__()
    with Lease(tmp_path, "allocation", supersedes=lambda: True) as second:
        with pytest.raises(LeaseLostError):
            first.check()
        first.__exit__()
        second.check()
        assert current_owner(tmp_path)
    assert current_owner(tmp_path) is None
    assert [file.name for file in (tmp_path / "lease").iterdir()] == ["2"]


def test_a_command_on_another_host_is_never_superseded(tmp_path, monkeypatch):
    monkeypatch.setattr(lease, "_CONTROL_WAIT_S", 0)
    owner = lease.Owner(Identity("login1", "another boot", 4242, 1), "control")
    (tmp_path / "lease").mkdir()
    (tmp_path / "lease/1").write_bytes(durable.encode(owner, lease.FORMAT))
    with pytest.raises(OwnedError, match="login1"):
        Lease(tmp_path, "allocation", supersedes=lambda: True).__enter__()
