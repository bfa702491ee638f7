"""The test that an engine must pass on a host before it is used there."""

import os
import sys

from ckptorch.runtime import selftest
from ckptorch.runtime.environment import Environment
from ckptorch.sdk.engine import Installation


def test_self_test_is_not_repeated_where_its_result_cannot_be_stored(monkeypatch):
    tests = []
    monkeypatch.setenv("XDG_CACHE_HOME", os.devnull)
    monkeypatch.setattr(selftest, "_test", lambda *given: tests.append(given))
    for _ in range(2):
        found = [Installation(sys.executable, "1")]
        selftest.first_working("any", found, Environment({}), "/tmp", fresh=False)
    assert len(tests) == 1
