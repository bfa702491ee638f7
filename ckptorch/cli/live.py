"""The display for a terminal. Only this file imports much of rich, which is slow to load."""

from collections.abc import Iterator
from contextlib import contextmanager

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.text import Text

from ckptorch.cli.terminal import Styled, printable


class LiveDisplay:
    def __init__(self, live: Live) -> None:
        self._live = live
        self._shown: object = None

    def tell(self, line: object) -> None:
        self._live.console.print(Text.from_ansi(printable(line)), soft_wrap=True)

    def show(self, view: Styled, progress: float | None = None) -> None:
        console = self._live.console
        if self._shown == (shown := (view, progress, console.size)):
            return
        self._shown = shown
        visible = "\n".join(view.split("\n")[: console.height + 1])
        parts: list[RenderableType] = [Text.from_ansi(visible, no_wrap=True, overflow="ellipsis")]
        if progress is not None:
            parts.append(ProgressBar(total=1, completed=progress, width=40))
        self._live.update(Group(*parts), refresh=True)


@contextmanager
def live_display(on_stderr: bool) -> Iterator[LiveDisplay]:
    console = Console(stderr=on_stderr)
    with Live(
        console=console,
        auto_refresh=False,
        transient=True,
        redirect_stdout=False,
        redirect_stderr=False,
    ) as live:
        yield LiveDisplay(live)
