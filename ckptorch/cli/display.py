"""Where a long command shows how things stand: redrawn on a terminal, plain lines elsewhere."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Protocol

from ckptorch.cli.terminal import Styled, is_fancy, note, say


class Display(Protocol):
    def tell(self, line: object) -> None:
        """Add to the story, which stays."""

    def show(self, view: Styled, progress: float | None = None) -> None:
        """Replace the view below the story, if there can be one."""


@contextmanager
def display(*, on_stderr: bool = True) -> Iterator[Display]:
    if is_fancy(sys.stderr if on_stderr else sys.stdout):
        from ckptorch.cli.live import live_display

        with live_display(on_stderr) as live:
            yield live
    else:
        yield _Plain(on_stderr)


class _Plain:
    def __init__(self, on_stderr: bool) -> None:
        self._print = note if on_stderr else say

    def tell(self, line: object) -> None:
        self._print(line)

    def show(self, view: Styled, progress: float | None = None) -> None:
        pass
