"""Every key of a job file. Loading, `--set`, suggestions and the JSON Schema all follow this table.

To add a key, add its field to the model, which holds the default, and one entry here. A backend
declares its own keys: see `ckptorch.sdk.keys`.
"""

from ckptorch.base.units import MINUTE
from ckptorch.jobfile import job_kinds as job
from ckptorch.sdk import registry
from ckptorch.spec.kinds import (
    PATH,
    PATTERNS,
    SCRIPT,
    SIZE,
    WORD,
    Key,
    choice,
    duration,
    integer,
    one_of,
)

_AUTO = {"auto": "auto"}
_NEVER = dict.fromkeys(("never", "no", "off", "false"), "never")
_UNLIMITED = dict.fromkeys(("unlimited", "infinite"))

CORE_KEYS = {
    "name": Key(job.NAME, "What the job is known by. Default: the file's stem."),
    "command": Key(job.COMMAND, "A string runs in a shell; a list runs as is."),
    "workdir": Key(PATH, "Where the command runs, relative to the job file.", ("cwd", "chdir")),
    "env": Key(job.ENVIRONMENT, "Environment variables, as typed.", ("environment",)),
    "setup": Key(SCRIPT, "Shell lines, run at the start of every allocation.", ("modules",)),
    "engine": Key(
        job.backend("auto", *registry.names("engine")), "What saves and restores the job."
    ),
    "scheduler": Key(job.backend("auto", *registry.names("scheduler")), "What grants allocations."),
    "walltime": Key(
        duration(_UNLIMITED, bare_unit_s=MINUTE),
        "The length of one allocation. A bare number is minutes.",
        ("time", "time_limit"),
        suffix="_s",
    ),
    "profile": Key(WORD, "A named set of defaults: your own, your site's or a shipped one."),
    "array": Key(job.ARRAY, "Tasks, as for sbatch --array. Each sees CKPTORCH_TASK."),
    "workers.count": Key(integer(1, 4096), "How many copies of the command run. Each sees RANK."),
    "workers.recovery": Key(
        one_of("worker", "group"), "Whether a worker that dies is restored alone, or with all."
    ),
    "workers.leader": Key(job.COMMAND, "A command that starts before the workers."),
    "workers.nodes": Key(integer(1, 4096), "How many nodes the workers are spread over."),
    "resources.cpus": Key(integer(1, 65536), "CPU cores.", ("cores", "cpus_per_task")),
    "resources.memory": Key(
        SIZE, "Memory. G is 2^30; a bare number is MiB.", ("mem", "ram"), suffix="_bytes"
    ),
    "resources.gpus": Key(integer(0, 1024), "GPUs."),
    "checkpoint.every": Key(
        duration(_AUTO | _NEVER),
        "Time between periodic checkpoints: auto, never or a duration.",
        ("interval",),
        suffix="_s",
    ),
    "checkpoint.margin": Key(
        duration(_AUTO), "How long before the deadline the last checkpoint starts.", suffix="_s"
    ),
    "checkpoint.keep": Key(integer(1, 1_000_000), "How many checkpoints are kept."),
    "checkpoint.rehearse": Key(
        choice("auto", "always", "never", yes="always", no="never"),
        "Whether a checkpoint is proven by a trial restore.",
    ),
    "checkpoint.files": Key(PATTERNS, "Globs: more files to save and roll back with the job."),
    "checkpoint.ignore": Key(PATTERNS, "Globs: files never to save or roll back.", ("exclude",)),
    "checkpoint.dir": Key(
        PATH, "Where checkpoints go. Default: the job's directory.", ("directory", "path")
    ),
    "checkpoint.scratch": Key(PATH, "A node-local directory with the same path on every node."),
    "limits.allocations": Key(integer(1, 1_000_000), "The most allocations that the job may use."),
    "limits.retries": Key(integer(0, 1_000_000), "How often a fault is retried."),
    "limits.total_time": Key(
        duration(_UNLIMITED), "The most time over all allocations.", suffix="_s"
    ),
    "signal.send": Key(job.SIGNAL, "The signal that makes the program save and exit, or none."),
    "signal.resume": Key(job.COMMAND, "The command that resumes. Default: `command` again."),
    "signal.saved_status": Key(integer(0, 255), "The exit status that means saved and unfinished."),
    "hooks.checkpoint": Key(SCRIPT, "Shell lines to run after each checkpoint."),
    "hooks.requeue": Key(SCRIPT, "Shell lines to run when the job is requeued."),
    "hooks.completed": Key(SCRIPT, "Shell lines to run when the job has completed."),
    "hooks.failed": Key(SCRIPT, "Shell lines to run when the job has failed."),
}


def backend_keys() -> dict[str, Key]:
    return {
        f"{section}.{field.removesuffix(key.suffix)}": key
        for section, options in registry.options().items()
        for field, key in options.keys().items()
    }


def job_keys() -> dict[str, Key]:
    return CORE_KEYS | backend_keys()
