"""The heartbeat between a group's supervisor and that of a part."""

import sys
import threading
from contextlib import closing

import pytest

from ckptorch.group import link
from ckptorch.group.messages import Ping

pytestmark = pytest.mark.slow

PART_WITHOUT_STORAGE = """
import os, time
from ckptorch.group.link import LinkToGroup
LinkToGroup(lambda is_ordered: os._exit(0 if is_ordered else 9)).has_storage = lambda: False
time.sleep(600)
"""


@pytest.mark.parametrize("others_have_storage", [True, False])
def test_a_part_without_storage_is_lost_only_if_the_others_have_it(
    tmp_path, monkeypatch, others_have_storage
):
    monkeypatch.setattr(link, "_BEATS_WITHOUT_STORAGE", 2)
    pings, is_decided = [], threading.Event()

    def ping():
        pings.append(Ping(others_have_storage, False))
        if len(pings) > 5:
            is_decided.set()
        return pings[-1]

    argv = [sys.executable, "-c", PART_WITHOUT_STORAGE]
    with closing(link.LinkToPart(argv, tmp_path / "log", ping, is_decided.set)) as part:
        is_decided.wait()
        assert (part.is_lost, part.exit_status) == (
            (True, 9) if others_have_storage else (False, None)
        )
