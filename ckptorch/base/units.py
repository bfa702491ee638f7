"""Durations and sizes, as people type and read them."""

import re
from fractions import Fraction

from ckptorch.errors import InputError

MINUTE, HOUR, DAY = 60, 3600, 86400
MIB = 1 << 20

_NUMBER = r"(?:[0-9]{1,20}(?:\.[0-9]{1,20})?|\.[0-9]{1,20})"
_SECONDS_IN = {
    name: seconds
    for seconds, names in (
        (Fraction(1, 1000), "ms msec millisecond milliseconds"),
        (Fraction(1), "s sec secs second seconds"),
        (Fraction(MINUTE), "m min mins minute minutes"),
        (Fraction(HOUR), "h hr hrs hour hours"),
        (Fraction(DAY), "d day days"),
        (Fraction(7 * DAY), "w week weeks"),
    )
    for name in names.split()
}
_TERM = re.compile(rf"({_NUMBER}) ?([a-z]+),? ?(?:and )?")
_CLOCK = re.compile(r"(?:([0-9]{1,9})-)?([0-9]{1,9}(?::[0-9]{1,9}){0,2})")
_SIZE_UNITS = ("B", "KiB", "MiB", "GiB", "TiB", "PiB")
_SIZE = re.compile(
    rf"({_NUMBER}) ?(b|bytes?|[kmgtp]i?b?|(?:kilo|kibi|mega|mebi|giga|gibi|tera|tebi)bytes?)?"
)


def parse_duration(text: str, *, bare_unit_s: int | None = None) -> float:
    """Seconds in `1h30m`, `90 sec` or any spelling of `sbatch --time`.

    A bare number counts in `bare_unit_s`; without that it is refused as ambiguous.
    """
    spelling = " ".join(text.lower().split())
    if re.fullmatch(_NUMBER, spelling):
        if bare_unit_s is None:
            raise InputError(f"{text!r} has no unit. Write {spelling}s, {spelling}m or {spelling}h")
        return float(Fraction(spelling) * bare_unit_s)
    seconds = _clock_seconds(spelling)
    if seconds is None:
        seconds = _unit_seconds(spelling)
    if seconds is None:
        raise InputError(
            f"{text!r} is not a duration. Write it like 90s, 1h30m, 1.5h, 2d, 4:00:00 or 2-12:00:00"
        )
    return seconds


def _clock_seconds(spelling: str) -> float | None:
    """sbatch's M:S, H:M:S, D-H, D-H:M and D-H:M:S."""
    match = _CLOCK.fullmatch(spelling)
    if not match:
        return None
    days, fields = match[1], [int(field) for field in match[2].split(":")]
    units = (HOUR, MINUTE, 1) if days or len(fields) == 3 else (MINUTE, 1)
    seconds = sum(field * unit for field, unit in zip(fields, units, strict=False))
    return float(int(days or 0) * DAY + seconds)


def _unit_seconds(spelling: str) -> float | None:
    terms: dict[Fraction, Fraction] = {}
    position = 0
    while match := _TERM.match(spelling, position):
        unit = _SECONDS_IN.get(match[2])
        if unit is None or unit in terms:
            return None
        terms[unit] = Fraction(match[1])
        position = match.end()
    if not terms or position < len(spelling):
        return None
    return float(sum(unit * count for unit, count in terms.items()))


def parse_size(text: str) -> int:
    """Bytes in `8G`, `1.5 GiB` or `512mb`. As in SLURM, G is 2^30 and a bare number is MiB."""
    match = _SIZE.fullmatch(" ".join(text.lower().split()))
    if not match:
        raise InputError(f"{text!r} is not a size. Write it like 512M, 8G or 1.5T")
    power = "bkmgtp".index((match[2] or "m")[0])
    return round(Fraction(match[1]) * (1 << 10 * power))


def format_duration(seconds: float) -> str:
    """For people: `0.04s`, `2.5s`, `45s`, `1h30m`, `2d4h`. It rounds to two units."""
    if seconds < 0:
        return "-" + format_duration(-seconds)
    if seconds < 10:
        return f"{round(seconds, 2 if seconds < 1 else 1):g}s"
    if DAY - MINUTE / 2 <= seconds < DAY:
        return "1d"  # not 24h
    for large, small, names in ((DAY, HOUR, "dh"), (HOUR, MINUTE, "hm"), (MINUTE, 1, "ms")):
        if round(seconds) >= large:
            whole, rest = divmod(round(seconds / small), large // small)
            return f"{whole}{names[0]}" + (f"{rest}{names[1]}" if rest else "")
    return f"{round(seconds)}s"


def format_size(size: float) -> str:
    """For people: `512 B`, `1.2 GiB`, `131 MiB`."""
    power = 0
    while abs(size) >= 1023.5 and power < len(_SIZE_UNITS) - 1:
        size /= 1024
        power += 1
    return f"{round(size, 1 if power and abs(size) < 100 else 0):g} {_SIZE_UNITS[power]}"
