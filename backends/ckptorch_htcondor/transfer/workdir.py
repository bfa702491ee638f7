"""The job's working directory on the node: its inputs go in, and its outputs go home."""

import os
import shutil
import stat
import subprocess
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path, PurePath

from msgspec.structs import replace

from ckptorch.record.jobdir import JobDirectory, View
from ckptorch.runtime.scratch import Scratch, scratch_path
from ckptorch.sandbox.container import Container, NamespaceError
from ckptorch_htcondor import terms
from ckptorch_htcondor.chirp import Chirp
from ckptorch_htcondor.transfer.mirror import blocks_of
from ckptorch_htcondor.transfer.order import matches


class Workdir:
    def __init__(self, path: Path, inputs: Path) -> None:
        self.path = path
        path.mkdir(mode=0o700)
        subprocess.run(["tar", "-xpf", inputs, "-C", path], check=True)
        inputs.unlink()
        self._as_sent = {name: self._stamp(name) for name in self._walk("")}

    def outputs(self, patterns: Sequence[str], warn: Callable[[str], None]) -> list[str]:
        """With no `patterns`, all that the job has made or changed."""
        names = set()
        for pattern in patterns:
            if not (found := matches(pattern, self.path)):
                warn(f"The job left nothing that matches {pattern} in htcondor.outputs.")
            for match in found:
                names |= {os.path.normpath(match), *self._walk(os.path.normpath(match))}
        if not patterns:
            names = {name for name in self._walk("") if "__pycache__" not in name.split("/")}
        return sorted(name for name in names if self._stamp(name) != self._as_sent.get(name))

    def send(self, chirp: Chirp, names: Sequence[str], home: PurePath) -> None:
        made = {home}
        for name in names:
            # The protocol has no way to say a line break.
            source, target = self.path / name, home / name.replace("\n", "%0A")
            status = source.lstat()
            for directory in (*reversed(target.parents), target):
                wanted = directory != target or stat.S_ISDIR(status.st_mode)
                if wanted and directory.is_relative_to(home) and directory not in made:
                    with suppress(FileExistsError):
                        chirp.call("mkdir", directory, 0o777)
                    made.add(directory)
            if stat.S_ISLNK(status.st_mode):
                with suppress(FileNotFoundError):
                    chirp.call("unlink", target)
                chirp.call("symlink", os.readlink(source), target)
            elif stat.S_ISREG(status.st_mode):
                with source.open("rb") as file:
                    chirp.replace(target, blocks_of(file, status.st_size))
                chirp.call("chmod", target, stat.S_IMODE(status.st_mode))

    def _walk(self, top: str) -> Iterator[str]:
        for parent, directories, files in os.walk(self.path / top):
            for name in (*directories, *files):
                yield os.path.relpath(os.path.join(parent, name), self.path)

    def _stamp(self, name: str) -> tuple[int, ...]:
        status = (self.path / name).lstat()
        return status.st_mode, status.st_size, status.st_mtime_ns


@contextmanager
def placed(job: JobDirectory, sandbox: Path) -> Iterator[Workdir]:
    """The sandbox has a new path at each start, so the job is shown paths that last.

    Its files stay in the sandbox, where HTCondor counts and clears them, and are mounted at those
    paths. On a node without namespaces they have to be there really.
    """
    spec, scratch = job.spec, scratch_path(job)
    with Scratch(scratch.with_name(f"{scratch.name}.files")) as lasting:
        view = job.view(View(f"{lasting.path}/work", f"{lasting.path}/job"))
        path = sandbox / "work"
        try:
            Container(namespaces=True).close()
        except NamespaceError:
            path = Path(view.workdir)
            job.path.symlink_to(shutil.move(job.path, view.directory))
        workdir = Workdir(path, sandbox / terms.INPUTS)
        # HTCondor gives a job no home. This one is saved with the job, and never moves.
        env = {"HOME": str(Scratch(scratch).tmp), **spec.env}
        policy = replace(spec.checkpoint, dir=None)
        job.update(replace(spec, workdir=str(path), env=env, checkpoint=policy))
        yield workdir
