"""Printing. Names, reasons and output come from users and programs, and are never trusted."""

import json
import os
import re
import sys
from collections.abc import Iterable, Sequence
from typing import TextIO

import click

# Controls but for the newline, marks that reorder text, and bytes that were not UTF-8.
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
    """Whether colours and redrawing are welcome."""
    return (
        is_terminal(stream) and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"
    )


def say(text: object = "") -> None:
    """A result, on stdout."""
    click.echo(printable(text), color=is_fancy(sys.stdout))


def note(text: object = "") -> None:
    """Progress or trouble, on stderr."""
    click.echo(printable(text), err=True, color=is_fancy(sys.stderr))


def show_json(value: object, *, one_line: bool = False) -> None:
    import msgspec

    # The standard encoder carries names that are not UTF-8, but is slow at indenting.
    text = json.dumps(msgspec.to_builtins(value))
    if not one_line:
        try:
            text = msgspec.json.format(text)
        except msgspec.DecodeError:
            text = json.dumps(json.loads(text), indent=2)
    click.echo(text)


def columns(rows: Iterable[Sequence[object]]) -> Styled:
    """Aligned, one line a row. rich's tables take a second for a thousand rows."""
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
    """After a broken pipe, so that Python's last flush does not complain of it."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def _width(cell: str) -> int:
    text = click.unstyle(cell) if "\x1b" in cell else cell
    if text.isascii():
        return len(text)
    from rich.cells import cell_len

    return cell_len(text)
