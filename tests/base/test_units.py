import pytest

from ckptorch.base.units import format_duration, format_size, parse_duration, parse_size
from ckptorch.errors import InputError


@pytest.mark.parametrize(
    ("seconds", "spellings"),
    [
        (5400, ["90", "90:00", "1:30:00", "01:30:00", "0-1:30", "0-01:30:00", "1h30m", "1.5H"]),
        (5400, ["1 h 30 min", "1 Hour, 30 Minutes", "1 hour and 30 mins", "90\xa0min", "5400s"]),
        (240, ["4:00"]),
        (216000, ["2-12", "2-12:00", "2d12h", "2.5 days", "60:00:00"]),
        (0.25, ["250ms", ".25s"]),
    ],
)
def test_duration_spellings(seconds, spellings):
    assert {parse_duration(text, bare_unit_s=60) for text in spellings} == {seconds}


@pytest.mark.parametrize(
    "text", ["", "h", "-5m", "1h30", "1,5h", "1h1h", "4 months", "1:2:3:4", "nan", "1e3s", "2-"]
)
def test_not_a_duration(text):
    with pytest.raises(InputError, match="is not a duration"):
        parse_duration(text, bare_unit_s=60)


def test_size_spellings():
    spellings = ["1536", "1536M", "1536mb", "1.5G", "1.5 GiB", "1.5Gi", "1.5 gigabytes", "1572864K"]
    assert {parse_size(text) for text in spellings} == {1536 * 2**20}
    assert parse_size("2T") == 2 * 2**40


@pytest.mark.parametrize("text", ["", "G", "-1G", "1,5G", "8 GG", "1,024", "lots"])
def test_not_a_size(text):
    with pytest.raises(InputError, match="is not a size"):
        parse_size(text)


def test_format_duration():
    expected = {0: "0s", 0.042: "0.04s", 2.5: "2.5s", 9.99: "10s", 45.4: "45s", 59.6: "1m"}
    expected |= {90: "1m30s", 3599.7: "1h", 5400: "1h30m", 86390: "1d", 187200: "2d4h", -3: "-3s"}
    expected |= {3580: "59m40s", 85500: "23h45m"}
    assert {seconds: format_duration(seconds) for seconds in expected} == expected


def test_format_size():
    expected = {0: "0 B", 1023: "1023 B", 1024: "1 KiB", 2**20 - 1: "1 MiB"}
    expected |= {int(1.2 * 2**30): "1.2 GiB", int(131.3 * 2**20): "131 MiB"}
    assert {size: format_size(size) for size in expected} == expected
