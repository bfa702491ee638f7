"""The Debian packages that make up CRIU, as pins.json lists them. scripts/renew-pins writes it."""

import hashlib
import platform
from pathlib import Path

import msgspec

FILE = Path(__file__).with_name("pins.json")

Downloads = dict[str, bytes]
"""The contents of packages, by their paths in the Debian archive."""


class Package(msgspec.Struct, frozen=True):
    path: str
    size: int
    sha256: str

    @property
    def name(self) -> str:
        return self.path.rpartition("/")[2]

    def fault_in(self, data: bytes) -> str | None:
        """What keeps `data` from being this package, if anything does."""
        if len(data) < self.size:
            return f"it is cut short, at {len(data)} of {self.size} bytes"
        if hashlib.sha256(data).hexdigest() != self.sha256:
            return "it has been altered: its SHA-256 is not the pinned one"
        return None


class Pins(msgspec.Struct, frozen=True):
    archives: list[str]
    """Debian's public mirror, and its snapshot archive as of the day of pinning."""
    machines: dict[str, list[Package]]
    """The packages for each architecture, which is named as by `uname -m`."""

    @property
    def packages(self) -> list[Package]:
        return self.machines.get(platform.machine(), [])


def load_pins() -> Pins:
    return msgspec.json.decode(FILE.read_bytes(), type=Pins)
