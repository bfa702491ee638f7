"""`ckptorch check` tells a sound restore from a broken one, and both from chance."""

import json
import os
import sys

import pytest

pytestmark = pytest.mark.needs("criu")


def check(user, body, *options, status=0, engine="criu", steps=25):
    loop = f"import os, time\nfor step in range({steps}):\n    time.sleep(0.08)\n    {body}"
    file = user.write_job([sys.executable, "-S", "-u", "-c", loop], engine=engine)
    done = user("check", file, "--cycles=2", "--json", *options, status=status)
    return json.loads(done.stdout)["engines"][0] if done.stdout else done.stderr


def test_a_sound_program_is_identical_and_its_real_files_are_untouched(user, engine):
    (user.dir / "log").write_text("real\n")
    found = check(user, "print(step, file=open('log', 'a')); open('new', 'w')", engine=engine)
    assert (found["verdict"], found["cycles"]) == ("identical", 2)
    assert found["image_bytes"] > 1 << 20 and found["pause_s"] > 0
    assert (user.dir / "log").read_text() == "real\n"
    assert sorted(os.listdir(user.dir)) == ["job.yaml", "log"]


def test_chance_is_not_blamed_on_the_restore(user):
    assert (
        check(user, "print(step, int.from_bytes(os.urandom(4), 'big'))")["verdict"]
        == "nondeterministic"
    )


def test_a_restore_that_changes_the_result_is_found_beside_chance(user):
    born = "open('/proc/self/stat').read().split()[21]"
    body = f"first = {born} if step == 0 else first; print(time.time(), first == {born})"
    found = check(user, body, status=1)
    assert found["verdict"] == "differs" and "False" in found["reason"], found


def test_a_program_that_cannot_be_saved_fails_with_the_cause(user):
    connect = "s = __import__('socket'); a = s.create_server(('127.0.0.1', 0))"
    body = f"{connect}; b = s.create_connection(a.getsockname()), a.accept()"
    found = check(user, body, "--time=2s", status=1, steps=9999)
    assert found["verdict"] == "fails" and "TCP" in found["reason"]


def test_a_program_that_fails_anyway_is_bad_input(user):
    assert "fails even under no engine" in check(user, "1 / 0", status=2)
