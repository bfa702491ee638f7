"""Files go back in time with the process."""

import os
import shutil
import subprocess
import sys

import pytest

from support.jobs import program

STEPS = 4


def prepare(folder):
    (folder / "out").mkdir(parents=True)
    (folder / "out/existing").write_text("from before the job\n")
    for step in range(STEPS):
        (folder / f"out/input-{step}").write_text(f"input {step}\n")


def contents(folder):
    return {
        str(path.relative_to(folder)): (
            os.readlink(path) if path.is_symlink() else path.is_dir() or path.read_bytes()
        )
        for path in folder.rglob("*")
    }


@pytest.fixture
def expected(tmp_path):
    folder = tmp_path / "uninterrupted"
    prepare(folder)
    (folder / "gate").write_text(str(STEPS + 1))
    env = {**os.environ, "TMPDIR": str(folder)}
    subprocess.run(program("scribbler", STEPS), cwd=folder, env=env, check=True)
    return contents(folder / "out")


def begin(user, engine):
    prepare(user.dir)
    user.allow(0)
    user.submit(program("scribbler", STEPS), engine=engine, checkpoint={"every": "never"})


def advance(user, steps):
    user.allow(steps)
    user.wait_for_output(f"step {steps - 1}")


def finish(user):
    user.allow(STEPS + 1)
    assert user.wait()["state"] == "completed", user.log()
    assert user.stdout() == "".join(f"step {step}\n" for step in range(STEPS))
    return contents(user.dir / "out")


def test_every_kind_of_change_is_undone(user, engine, expected):
    begin(user, engine)
    advance(user, 1)
    user("checkpoint", "job")
    at_checkpoint = contents(user.dir / "out")
    advance(user, 3)
    user.lose_node()
    (user.dir / "out/colleague").write_text("not the job's")

    user.allow(1)
    user("resume", "job")
    user.wait_for_events("restored")
    assert contents(user.dir / "out") == at_checkpoint | {"colleague": b"not the job's"}
    aside = contents(user.job_dir() / "rolled-back/1" / user.dir.relative_to("/") / "out")
    assert aside["created-2"] == b"new\n"
    user("checkpoint", "job")
    assert finish(user) == expected | {"colleague": b"not the job's"}
    assert not user.status()["warnings"]


def test_any_kept_checkpoint_can_be_chosen_and_a_later_one_after_it(user, engine, expected):
    begin(user, engine)
    seen = {}
    for number, steps in ((1, 1), (2, 3)):
        advance(user, steps)
        user("checkpoint", "job")
        seen[number] = contents(user.dir / "out")
    user.allow(0)
    for restores, number in enumerate((1, 2), 1):
        user("cancel", "job")
        user("resume", "job", "--from", number)
        user.wait_for_events("restored", restores)
        assert contents(user.dir / "out") == seen[number]
    assert finish(user) == expected


def test_job_lost_before_its_first_checkpoint_starts_on_clean_files(user, engine, expected):
    begin(user, engine)
    advance(user, 2)
    user.lose_node()
    user("resume", "job")
    assert finish(user) == expected


@pytest.mark.needs("criu")
def test_open_outputs_that_were_deleted_come_back_when_asked(user, expected):
    begin(user, "criu")
    advance(user, 2)
    user("pause", "job")
    for name in ("held", "mapped"):
        (user.dir / "out" / name).unlink()
    user("resume", "job", "--files", "roll-back")
    assert finish(user) == expected


def test_moved_working_directory(user, engine, expected):
    begin(user, engine)
    advance(user, 2)
    user("pause", "job")
    old, user.dir = user.dir, user.dir.rename(user.root / "moved here")
    user("resume", "job")
    assert finish(user) == expected
    user.wait_for_exit_of_processes()
    assert not old.exists()


@pytest.mark.needs("criu")
def test_rollback_that_is_killed_is_finished_by_the_next(user):
    count = 1500
    code = (
        "import gate\nprint('ready', flush=True)\ngate.wait_for_step(0)\n"
        f"for n in range({count}): open(f'out/{{n}}', 'x').close()\n"
        "print('written', flush=True)\ngate.wait_for_step(1)"
    )
    out = user.dir / "out"
    out.mkdir()
    user.allow(0)
    shutil.copy(program("gate")[-1], user.dir)
    user.submit([sys.executable, "-c", code], engine="criu", checkpoint={"every": "never"})
    user.wait_for_output("ready")
    user("checkpoint", "job")
    user.allow(1)
    user.wait_for_output("written")
    user("cancel", "job")

    user.allow(0)
    restore = user.start("run", "job.yaml")
    while (out / "999").exists():  # The first to go.
        assert restore.poll() is None
    restore.kill()
    restore.wait()
    user("resume", "job")
    user.wait_for_events("restored")
    assert not os.listdir(out)
    user.allow(2)
    assert user.wait()["state"] == "completed"
    assert len(os.listdir(out)) == count


@pytest.mark.needs("criu")
def test_large_append_only_output_is_not_stored_again(user):
    loop = "while [ ! -e more ]; do sleep 0.05; done"
    user.submit(
        f"head -c 40M /dev/urandom > big; echo one; {loop}; echo x >> big; echo two; sleep 600",
        engine="criu",
    )
    user.wait_for_output("one")
    user("checkpoint", "job")
    (user.dir / "more").touch()
    user.wait_for_output("two")
    user("checkpoint", "job")
    first, *_, last = user.checkpoints()
    assert first["new_bytes"] > 40 << 20 > 10 * last["new_bytes"]


@pytest.mark.needs("criu")
def test_static_program_with_listed_files(user):
    source = user.dir / "count.c"
    source.write_text(
        "#include <stdio.h>\n#include <unistd.h>\n"
        'void note(char *text) { FILE *f = fopen("log.txt", "a"); fputs(text, f); fclose(f); '
        "puts(text); fflush(stdout); }\n"
        'int main() { note("a"); while (access("go", F_OK)) usleep(10000); note("b"); '
        'while (access("end", F_OK)) usleep(10000); }'
    )
    subprocess.run(["gcc", "-static", source, "-o", user.dir / "count"], check=True)
    user.submit(["./count"], checkpoint={"files": ["*.txt"], "every": "never"})
    user.wait_for_output("a")
    user("checkpoint", "job")
    (user.dir / "go").touch()
    user.wait_for_output("b")
    user.lose_node()
    (user.dir / "end").touch()
    user("resume", "job", "--wait")
    assert (user.dir / "log.txt").read_text() == "ab"
    assert user.status()["engine"] == "criu"
