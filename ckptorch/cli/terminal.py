"""Prints lines, tables, JSON and live views, and escapes text that could control a terminal.

`ckptorch --help` imports this module, so slow libraries are imported only where they are used.
"""

import json
import os
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, TextIO

import click

if TYPE_CHECKING:
    from rich.live import Live

# Control characters other than the newline, marks that reorder text, and bytes that were not UTF-8.
_UNSAFE = re.compile("[\x00-\x09\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


class Styled(str):
    """Safe text, whose only escapes are ckptorch's own colours."""


def printable(text: object) -> Styled:
    if isinstance(text, Styled):
        return text
    return Styled(_UNSAFE.sub(lambda unsafe: ascii(unsafe[0])[1:-1], str(text)))


def styled(text: object, colour: str | None = None, *, bold: bool = False) -> Styled:
    return Styled(click.style(printable(text), fg=colour, bold=bold or None))


def join(*parts: object, by: str = "") -> Styled:
    return Styled(by.join(map(printable, parts)))


def is_terminal(stream: TextIO | None) -> bool:
    """A stream is None if the shell has closed it, as by `2>&-`."""
    return stream is not None and stream.isatty()


def is_fancy(stream: TextIO) -> bool:
    """Whether the stream is a terminal on which the user allows colours and redrawing."""
    return (
        is_terminal(stream) and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"
    )


def say(text: object = "") -> None:
    """Print a result on stdout."""
    click.echo(printable(text), color=is_fancy(sys.stdout))


def note(text: object = "") -> None:
    """Print progress or an error on stderr."""
    click.echo(printable(text), err=True, color=is_fancy(sys.stderr))


def show_json(value: object, *, one_line: bool = False) -> None:
    import msgspec

    # Only the standard encoder accepts names that are not UTF-8, but msgspec indents faster.
    text = json.dumps(msgspec.to_builtins(value))
    if not one_line:
        try:
            text = msgspec.json.format(text)
        except msgspec.DecodeError:
            text = json.dumps(json.loads(text), indent=2)
    click.echo(text)


def columns(rows: Iterable[Sequence[object]]) -> Styled:
    """Align rows in columns. rich's tables would take a second for a thousand rows."""
    cells = [[printable(cell).replace("\n", " ") for cell in row] for row in rows]
    widths = [[_width(cell) for cell in row] for row in cells]
    widest = [max(column) for column in zip(*widths, strict=True)]
    return Styled(
        "\n".join(
            "".join(
                cell + " " * (most - width + 2)
                for cell, width, most in zip(row, row_widths, widest, strict=True)
            ).rstrip()
            for row, row_widths in zip(cells, widths, strict=True)
        )
    )


def count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def silence(stream: TextIO) -> None:
    """Point a broken pipe at /dev/null, so that Python's last flush prints no error."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def _width(cell: str) -> int:
    text = click.unstyle(cell) if "\x1b" in cell else cell
    if text.isascii():
        return len(text)
    from rich.cells import cell_len

    return cell_len(text)


class Display:
    """Where a command that waits prints. In a pipe or a file, nothing can be redrawn."""

    def __init__(self, on_stderr: bool) -> None:
        self._print = note if on_stderr else say

    def print(self, line: object) -> None:
        """Print a line that stays."""
        self._print(line)

    def redraw(self, view: Styled, progress: float | None = None) -> None:
        """Replace the view below the printed lines."""


class _LiveDisplay(Display):
    def __init__(self, live: "Live") -> None:
        self._live = live
        self._shown: object = None

    def print(self, line: object) -> None:
        from rich.text import Text

        self._live.console.print(Text.from_ansi(printable(line)), soft_wrap=True)

    def redraw(self, view: Styled, progress: float | None = None) -> None:
        from rich.console import Group
        from rich.progress_bar import ProgressBar
        from rich.text import Text

        console = self._live.console
        if self._shown == (shown := (view, progress, console.size)):
            return
        self._shown = shown
        visible = "\n".join(view.split("\n")[: console.height + 1])
        text = Text.from_ansi(visible, no_wrap=True, overflow="ellipsis")
        bars = [] if progress is None else [ProgressBar(total=1, completed=progress, width=40)]
        self._live.update(Group(text, *bars), refresh=True)


@contextmanager
def display(*, on_stderr: bool = True) -> Iterator[Display]:
    if not is_fancy(sys.stderr if on_stderr else sys.stdout):
        yield Display(on_stderr)
        return
    from rich.console import Console
    from rich.live import Live

    with Live(
        console=Console(stderr=on_stderr),
        auto_refresh=False,
        transient=True,
        redirect_stdout=False,
        redirect_stderr=False,
    ) as live:
        yield _LiveDisplay(live)
