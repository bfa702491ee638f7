"""The files through which the session and the driver talk."""

import os
from pathlib import Path


class Workspace:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.origin = path / "origin.json"
        """The fit to go on with."""
        self.refusal = path / "refusal"
        """Why the driver gave up."""
        self._hold = path / "hold"

    def hold(self) -> Path:
        """Ask the driver to write the fit to the returned path, and then to wait."""
        answer = self.path / f"fit-{os.urandom(8).hex()}.json"
        self._hold.symlink_to(answer)
        return answer

    def release(self) -> None:
        if answer := self.held_for():
            self._hold.unlink()
            answer.unlink(missing_ok=True)

    def held_for(self) -> Path | None:
        try:
            return self._hold.readlink()
        except FileNotFoundError:
            return None
