"""Records come back as they were written."""

import math

import msgspec
import pytest

from ckptorch.base import durable


class Record(msgspec.Struct):
    name: str = ""
    value: float = 0.0


def reread(record):
    return durable.decode(durable.encode(record, 1), Record, 1, "the record")


@pytest.mark.parametrize("name", ["plain", "café", "caf\udce9"])
def test_any_file_name_is_kept(name):
    assert reread(Record(name=name)).name == name


def test_values_beyond_standard_json_are_kept():
    assert reread(Record(value=math.inf)).value == math.inf
    assert math.isnan(reread(Record(value=math.nan)).value)
