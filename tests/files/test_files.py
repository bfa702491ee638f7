"""Which paths are tracked, and that the job's own changes to them are undone."""

import os
import subprocess

import pytest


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
    folder.run("chmod 0 out/log")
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
    folder.stop()
    (folder.job / "files.log").write_bytes(b"damaged\n")
    folder.go_back(files)
    assert folder.save().files.keys() == files.files.keys()
    (warning,) = folder.warnings
    assert "files.log" in warning


@pytest.mark.parametrize("name", ["files.log", "changes.log"])
def test_no_flipped_bit_in_a_log_leaves_a_later_file_behind(folder, name):
    files = folder.save()
    folder.run("echo 1 > later")
    folder.stop()
    logs = {path: path.read_bytes() for path in folder.job.glob("*s.log")}
    whole = logs[folder.job / name]
    for place in [at for at, byte in enumerate(whole) if byte == ord("\n") or at % 17 == 0]:
        folder.stop()
        (folder.work / "later").write_text("1\n")
        for path, data in logs.items():
            path.write_bytes(data)
        flipped = whole[:place] + bytes([whole[place] ^ 1]) + whole[place + 1 :]
        (folder.job / name).write_bytes(flipped)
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
    assert said == f"w{folder.work}/log\n"
