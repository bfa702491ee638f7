"""Directories that earlier releases wrote still open, verify and go on.

Each archive holds a job, a group and a sweep of count.sh under the engine `signal`, paused at step
2 of 4. Never renew one: add another when a format changes.
"""

import platform
import subprocess
from pathlib import Path

import pytest


@pytest.mark.skipif(platform.machine() != "x86_64", reason="checkpoints hold the launcher")
@pytest.mark.parametrize(
    "archive", sorted(Path(__file__).parent.glob("*.tar.xz")), ids=lambda p: p.name
)
def test_paused_work_goes_on(user, archive):
    subprocess.run(["tar", "-xf", archive, "--strip-components=1"], cwd=user.dir, check=True)
    for name in ("job", "crew", "tune-000"):
        assert "intact" in user("verify", name).stdout
    assert [each["step"] for each in user.status("tune")["trials"]] == [2, 2]
    (user.dir / "go").touch()
    user("resume", "job", "crew", "tune", "--wait")
    for log in ("7", "80", "81", "1", "2"):
        expected = "".join(f"step={step} loss={log[0]}\n" for step in (1, 2, 3, 4))
        assert (user.dir / f"log-{log}").read_text() == expected
    assert [user.status(name)["restores"] for name in ("job", "crew", "tune-001")] == [1, 1, 1]
    assert user.status("tune")["best"]["params"] == {"x": 1}
