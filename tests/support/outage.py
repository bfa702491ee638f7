"""Storage that fails for a while, as NFS and Lustre do. Only ckptorch's Python notices."""

import errno
import os
from contextlib import contextmanager
from pathlib import Path


class Outage:
    """Affects the commands that the user starts from now on."""

    def __init__(self, user):
        self._user = user
        self._control, self._hit = user.root / "outage", user.root / "outage.hit"
        paths = [str(Path(__file__).with_name("outage_hook")), user.env.get("PYTHONPATH")]
        user.env["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
        user.env["CKPTORCH_TEST_OUTAGE"] = str(self._control)

    @contextmanager
    def of(self, pattern, code=errno.EIO):
        """Meanwhile, operations on the paths that match the regular expression fail."""
        self._hit.unlink(missing_ok=True)
        self._control.symlink_to(f"{code} {pattern}")
        try:
            yield
        finally:
            self._control.unlink()

    def was_hit(self):
        return self._hit.exists()

    def wait_for_hits(self, count=1):
        for _ in range(count):
            self._user.until(self.was_hit, "an operation that fails")
            self._hit.unlink()
