"""The real tracking library, file log and rollback around plain shell commands, with no engine."""

import os
import shutil
import subprocess
from contextlib import closing

import pytest

from ckptorch import native
from ckptorch.base.open_files import OpenFiles
from ckptorch.base.paths import PathMap
from ckptorch.files.keeper import FileKeeper
from ckptorch.spec.model import CheckpointPolicy
from ckptorch.store import Store


class Folder:
    """Each method stands for an allocation of its own."""

    def __init__(self, root):
        self.work, self.scratch = root / "work", root / "scratch"
        self.job = self.work / ".ckptorch/job"
        for directory in (self.job, self.scratch / "lib", self.scratch / "mailbox"):
            directory.mkdir(parents=True)
        for name in ("job.json", "journal.log"):
            (self.job / name).touch()
        self.env = {**os.environ, "LD_PRELOAD": shutil.copy(native.TRACKER, self.scratch / "lib")}
        self.store = Store(self.job / "checkpoints")
        self.policy, self.warnings = {}, []

    def keeper(self):
        keeper = FileKeeper(
            directory=self.job,
            mailbox=self.scratch / "mailbox",
            store=self.store,
            paths=PathMap({}),
            workdir=str(self.work),
            private=[],
            exempt=[str(self.scratch)],
            policy=CheckpointPolicy(**self.policy),
            warn=self.warnings.append,
        )
        return closing(keeper)

    def run(self, script):
        with self.keeper() as keeper:
            with subprocess.Popen(["bash", "-ec", script], cwd=self.work, env=self.env) as shell:
                while shell.poll() is None:
                    try:
                        keeper.check()
                    except OSError:
                        shell.kill()
                        raise
            assert shell.returncode == 0

    def save(self, *pids):
        open_files = OpenFiles()
        open_files.scan(pids)
        with self.keeper() as keeper, self.store.writer() as writer, keeper.new_snapshot() as made:
            keeper.capture(made, writer, open_files)
            writer.commit(len(self.store.numbers()) + 1, b"")
        return made.files

    def go_back(self, files=None):
        with self.keeper() as keeper:
            keeper.roll_back(files or {}, self.policy.get("files", ()) if files else ())


@pytest.fixture
def folder(tmp_path):
    return Folder(tmp_path)


def test_listed_file_that_was_created_unseen_is_gone_at_a_second_start(folder):
    folder.policy = {"files": ("*.txt",)}
    (folder.work / "input.txt").write_text("given")
    folder.go_back()
    (folder.work / "log.txt").write_text("by a static program")
    folder.go_back()
    assert [path.name for path in folder.work.glob("*.txt")] == ["input.txt"]


def test_glob_that_is_added_later_takes_no_file_away(folder):
    folder.go_back()
    (folder.work / "input.txt").write_text("given")
    folder.policy = {"files": ("*.txt",)}
    folder.go_back()
    assert (folder.work / "input.txt").exists()


def test_globs_leave_out_the_records_and_checkpoints_of_jobs(folder):
    folder.policy = {"files": (".",)}
    elsewhere = folder.work / "saves/ckptorch-0123456789ab"
    elsewhere.mkdir(parents=True)
    folder.go_back()
    folder.run("echo 1 > log")
    files = folder.save()
    (folder.job / "journal.log").write_text("saved")
    (elsewhere / "1.pack").touch()
    folder.run("echo 2 >> log")
    folder.go_back(files)
    assert (folder.job / "journal.log").read_text() == "saved"
    assert (folder.store.numbers(), os.listdir(elsewhere)) == ([1], ["1.pack"])
    assert (folder.work / "log").read_text() == "1\n"


@pytest.mark.parametrize("way_in", ["chmod u+w kept; echo new > kept", "cp -f /etc/passwd kept"])
def test_change_after_a_refused_attempt_is_undone(folder, way_in):
    (folder.work / "kept").write_text("old")
    (folder.work / "kept").chmod(0o444)
    folder.run(f"echo new > kept || true; {way_in}")
    folder.go_back()
    assert (folder.work / "kept").read_text() == "old"


def test_name_that_is_too_long_fails_only_the_call(folder):
    folder.run(f"echo > {'x' * 300} || echo refused > log")
    folder.go_back(folder.save())
    assert (folder.work / "log").read_text() == "refused\n"


def test_what_the_job_has_since_locked_is_rolled_back(folder):
    folder.run("mkdir out; echo 1 > out/log")
    files = folder.save()
    folder.run("echo 2 >> out/log; mkdir out/new; touch out/new/file; chmod -R a-w out")
    (folder.work / "out/log").chmod(0)
    folder.go_back(files)
    assert os.listdir(folder.work / "out") == ["log"]
    assert (folder.work / "out/log").read_text() == "1\n"


def test_link_to_a_descriptor_does_not_claim_the_supervisors_file(folder):
    with (folder.work / "supervisor.log").open("w") as log:
        (folder.work / "link").symlink_to(f"/dev/fd/{log.fileno()}")
        folder.run(f"exec {log.fileno()}> own.log; echo 1 > link")
    (folder.work / "supervisor.log").write_text("its own")
    folder.go_back()
    assert (folder.work / "supervisor.log").read_text() == "its own"


@pytest.mark.parametrize("pattern", ["cache", "cache/*.bin"])
def test_ignoring_holds_through_a_link(folder, tmp_path, pattern):
    (tmp_path / "shared [1]").mkdir()
    (folder.work / "cache").symlink_to(tmp_path / "shared [1]")
    folder.policy = {"ignore": (pattern,)}
    folder.run("echo 1 > cache/a.bin")
    folder.go_back()
    assert (folder.work / "cache/a.bin").exists()


def test_ignoring_does_not_reach_the_jobs_stdout(folder):
    folder.policy = {"ignore": ("*out",)}
    folder.run("echo 1 >> .ckptorch/job/stdout")
    folder.go_back()
    assert not (folder.job / "stdout").exists()


def test_file_whose_line_in_the_file_log_is_lost_goes_on_being_saved(folder):
    folder.run("echo 1 > log")
    files = folder.save()
    (folder.job / "files.log").write_bytes(b"damaged\n")
    folder.go_back(files)
    assert folder.save().keys() == files.keys()
    (warning,) = folder.warnings
    assert "files.log" in warning


def test_no_flipped_bit_in_the_file_log_leaves_a_later_file_behind(folder):
    files = folder.save()
    folder.run("echo 1 > later")
    file_log = folder.job / "files.log"
    whole = file_log.read_bytes()
    for place in range(len(whole)):
        (folder.work / "later").touch()
        file_log.write_bytes(whole[:place] + bytes([whole[place] ^ 1]) + whole[place + 1 :])
        folder.go_back(files)
        assert not (folder.work / "later").exists(), place
    assert not folder.warnings


@pytest.mark.parametrize("keeps_library", [True, False])
def test_process_that_has_dropped_the_library_is_named(folder, keeps_library):
    env = folder.env if keeps_library else {}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(["/bin/bash", "-c", "echo; read"], env=env, **pipes) as shell:
        shell.stdout.readline()
        folder.save(shell.pid)
    assert ["bash" in each for each in folder.warnings] == ([] if keeps_library else [True])


@pytest.mark.needs("criu")  # For namespaces.
def test_no_file_changes_unannounced_while_scratch_is_full(folder):
    script = f"""
        cd {folder.work}; box={folder.scratch}/mailbox
        mount -t tmpfs -o nr_inodes=2 none $box; touch $box/filler
        LD_PRELOAD={folder.env["LD_PRELOAD"]} bash -c 'echo > log' &
        trap "kill $!" EXIT
        for _ in $(seq 30); do [ -e log ] || sleep 0.01; done
        rm $box/filler
        until [ -e log ] || readlink $box/*; do sleep 0.01; done
    """
    argv = ["unshare", "-Ucm", "--keep-caps", "bash", "-ec", script]
    said = subprocess.run(argv, capture_output=True, text=True, timeout=60, check=False).stdout
    assert said == f"W{folder.work}/log\n"
