"""Runs a job in an Apptainer image.

An engine cannot save Apptainer's namespaces from outside. So Apptainer only sets them up, around a
shell that waits, and the job's container then joins them, with the engine inside.
"""

import os
import re
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from string import Template

import psutil
from msgspec.structs import replace

from ckptorch.base.processes import log_tail
from ckptorch.errors import InputError, UnfitNodeError
from ckptorch.spec.model import ContainerImage, JobSpec

_BIND_VARIABLES = (
    "APPTAINER_BIND",
    "APPTAINER_BINDPATH",
    "SINGULARITY_BIND",
    "SINGULARITY_BINDPATH",
)
# The others give a job files, a user or namespaces that no checkpoint would hold.
_SWITCHES = {"-e", "--cleanenv", "--no-home", "--no-eval", "--nv", "--rocm", "--unsquash"}
_SWITCHES |= {"-u", "--userns", "--underlay", "--disable-cache"}
_WITH_VALUE = {"-B", "--bind", "--env", "--env-file", "--no-mount", "--app", "--pwd", "--cwd"}
_WORD = re.compile(r"""\s*((?:[^\s'"\\]|'[^'$]*'|"[^"\\]*")+)""")
_SEVERAL_COMMANDS = re.compile(r"[;|\n`()]|(?<![<>])&(?!>)")


def unwrapped(spec: JobSpec) -> JobSpec:
    """Turn a plain `apptainer exec` at the head of the command into the key `container`."""
    if spec.container:
        return spec
    command = spec.command.strip() if isinstance(spec.command, str) else spec.command
    if isinstance(command, str) and _SEVERAL_COMMANDS.search(command):
        return spec
    words, options = _words(command, spec), list[str]()
    with suppress(StopIteration, KeyError, ValueError):  # Only a shell can tell what it means.
        if os.path.basename(next(words)[0]) == "apptainer" and next(words)[0] == "exec":
            for word, rest in words:
                if not word.startswith("-"):
                    image = ContainerImage(word, tuple(options))
                    return replace(spec, container=image, command=rest) if rest else spec
                options += [word, next(words)[0]] if word in _WITH_VALUE else [word]
    return spec


def _words(
    command: str | tuple[str, ...], spec: JobSpec
) -> Iterator[tuple[str, str | tuple[str, ...]]]:
    """Each word, with the rest of the command."""
    if not isinstance(command, str):
        yield from ((word, command[index + 1 :]) for index, word in enumerate(command))
        return
    variables = {**os.environ, "PWD": spec.workdir, **spec.env}
    while match := _WORD.match(command):
        command = command[match.end() :]
        word = Template("".join(shlex.split(match[1]))).substitute(variables)
        yield os.path.expanduser(word), command.lstrip()


def _options(image: ContainerImage) -> Iterator[tuple[str, str]]:
    words = iter(image.options)
    for word in words:
        name, equals, value = word.partition("=")
        yield name, next(words, "") if name in _WITH_VALUE and not equals else value


def check_options(image: ContainerImage) -> None:
    """Raise `InputError` for an option under which a process image would be incomplete."""
    for name, _ in _options(image):
        if name not in _SWITCHES | _WITH_VALUE:
            known = ", ".join(sorted(each for each in _SWITCHES | _WITH_VALUE if len(each) > 2))
            raise InputError(
                f"A job cannot be saved in a container that has the option {name}. Leave it out, "
                f"or set `engine: signal`. These options work: {known}."
            )


def renamed_directories(spec: JobSpec) -> dict[str, str]:
    """The host's directories that the container shows under other names, by those names."""
    if not (image := unwrapped(spec).container):
        return {}
    variables = {**os.environ, **spec.env}
    lists = [value for name, value in _options(image) if name in ("-B", "--bind")]
    lists += [variables.get(name, "") for name in _BIND_VARIABLES]
    binds = (bind.split(":") for bind in ",".join(lists).split(","))
    return {
        os.path.normpath(rest[0]): os.path.realpath(os.path.join(spec.workdir, source))
        for source, *rest in binds
        if rest and rest[0] not in ("", source)
    }


def command(
    image: ContainerImage, env: Mapping[str, str], binds: Mapping[str, str], *options: str
) -> list[str]:
    """What runs its further arguments in the image. `binds` is as for `Container`."""
    if not (program := shutil.which("apptainer", path=env.get("PATH", ""))):
        raise InputError(
            "The job has a `container`, but `apptainer` is not on PATH. Load it in `setup`."
        )
    mounts = [f"--bind={now}:{seen}" for seen, now in sorted(binds.items())]
    return [program, "--silent", "exec", *options, *mounts, *image.options, image.image]


class Namespaces:
    """Apptainer's user and mount namespaces for an image, until `close`."""

    def __init__(
        self,
        image: ContainerImage,
        env: Mapping[str, str],
        binds: Mapping[str, str],
        workdir: str,
        scratch: Path,
    ) -> None:
        # On an overlay, CRIU (4.2) cannot tell without root which file a mapping is of.
        run = command(image, env, binds, "--userns", "--underlay")
        argv = [*run, "/bin/sh", "-c", "echo $$; read _"]  # It ends when this process does.
        with tempfile.NamedTemporaryFile(dir=scratch) as log:
            self._process = subprocess.Popen(
                argv,
                env={"APPTAINER_TMPDIR": str(scratch), **env},
                cwd=workdir,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                start_new_session=True,
            )
            assert self._process.stdout
            try:  # An image's own scripts may print before the shell does.
                self.pid = int(next(line for line in self._process.stdout if line[:-1].isdigit()))
                shell = psutil.Process(self.pid)
                self.variables: dict[str, str] = shell.environ()
                self.workdir = shell.cwd()
            except (StopIteration, psutil.Error):
                self.close()
                details = log_tail(Path(log.name), 2)
                raise UnfitNodeError(f"Apptainer cannot start {image.image}: {details}") from None

    def close(self) -> None:
        self._process.communicate()
