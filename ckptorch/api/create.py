"""Finds or creates the directory for a job that is being submitted, and refuses early what would
fail later."""

import os
from pathlib import Path

from ckptorch.control.queueing import choose_scheduler
from ckptorch.errors import InputError, UnfitNodeError
from ckptorch.record import index
from ckptorch.record.index import as_argument, tasks_at
from ckptorch.record.jobdir import JobDirectory
from ckptorch.record.state import State
from ckptorch.record.worker_layout import has_parts
from ckptorch.runtime import environment, private_network, program, selection
from ckptorch.runtime.environment import scratch_root
from ckptorch.sdk import registry
from ckptorch.spec.model import JobSpec
from ckptorch.sweep.trial_jobs import sampled_spec


def open_or_create(
    spec: JobSpec,
    base: Path,
    *,
    check_engine: bool = True,
    stdin: str | None = None,
    runs_here: bool = False,
) -> tuple[JobDirectory, bool]:
    """The job's directory, and whether it had to be made."""
    path = index.home(base) / spec.name
    is_new = not JobDirectory.exists_at(path)
    if is_new:
        if not spec.array:
            _refuse_to_hide_an_array(path)
        _check_that_it_can_run(spec, check_engine, runs_here)
        job = JobDirectory.create(path, spec, stdin)
    else:
        job = JobDirectory(path)
        if _check_is_same_job(job, spec):
            _check_that_it_can_run(spec, check_engine, runs_here)
    index.remember(job.path)
    return job, is_new


def _refuse_to_hide_an_array(path: Path) -> None:
    """`cancel NAME` would reach only the job, and leave the tasks running."""
    if any(JobDirectory(task).spec.array for task in tasks_at(path)):
        raise InputError(
            f"An array named {path.name!r} exists in {path.parent}. Give this job another name, "
            f"or remove the array: ckptorch rm {as_argument(path)}"
        )


def _check_that_it_can_run(spec: JobSpec, check_engine: bool, runs_here: bool) -> None:
    if spec.sweep:
        spec = sampled_spec(spec.name, spec.sweep, 0)
        choose_scheduler(spec)
    if spec.engine != "auto":
        registry.engine(spec.engine)
    if check_engine:
        _check_directories(spec)
    if spec.setup:
        return  # It may provide the command or the engine, and runs only in allocations.
    env = environment.prepare(spec)
    program.check_runnable(spec, env.variables)
    if check_engine:
        # Only then can its GPU be tried now. A cluster's submit host seldom has one.
        on_node = runs_here or getattr(
            registry.scheduler(choose_scheduler(spec)), "runs_here", False
        )
        try:
            if has_parts(spec):  # First, since no other engine would help.
                private_network.check_is_allowed()
            selection.choose(spec, env, on_node=on_node)
        except UnfitNodeError as error:
            raise InputError(str(error)) from error


def _check_directories(spec: JobSpec) -> None:
    """Otherwise a mistyped path would show only at the first checkpoint, hours later."""
    way_out = "Correct the path, or submit with --unchecked if only the compute nodes have it."
    if not spec.setup:  # With it, the engine is not tried on this host either.
        _check_writable("checkpoint.scratch", Path(scratch_root(spec)), way_out)
    check_store(spec, way_out)


def check_store(spec: JobSpec, way_out: str) -> None:
    if spec.checkpoint.dir:  # It is made when it is needed.
        store = Path(spec.checkpoint.dir)
        existing = next(filter(os.path.lexists, (store, *store.parents)))
        _check_writable("checkpoint.dir", existing, way_out)


def _check_writable(key: str, path: Path, way_out: str) -> None:
    if not (os.path.isdir(path) and os.access(path, os.W_OK | os.X_OK)):
        raise InputError(f"{key}: {path} is no directory that you can write in. {way_out}")


def _check_is_same_job(job: JobDirectory, spec: JobSpec) -> bool:
    """Refuse changes that the saved processes would not follow. True if nothing is saved yet."""
    state, old = job.journal().state, job.spec
    if not state.has_saved_work and not state.allocations:
        return True
    changes = {
        "command": old.command != spec.command and not spec.sweep,
        "sweep": _sweep_design(old) != _sweep_design(spec),
        "workers": _worker_design(old) != _worker_design(spec),
        "workdir": os.path.isdir(old.workdir) and not os.path.samefile(old.workdir, spec.workdir),
    }
    if state.has_saved_work:
        changes |= {
            "env": old.env != spec.env,
            "engine": spec.engine not in ("auto", state.engine or old.engine),
            "checkpoint.dir": old.checkpoint.dir != spec.checkpoint.dir,
        }
    if changed := [key for key, differs in changes.items() if differs]:
        name, go_on = as_argument(job.path), ""
        if spec.script and state.has_saved_work:  # Often only an #SBATCH line was edited.
            go_on = f"`ckptorch resume {name} --set KEY=VALUE` continues it with other settings. "
        raise InputError(
            f"A job named {job.name!r} exists in {job.path.parent}, with another {changed[0]}. "
            f"{go_on}Give this one another name, or remove that one: ckptorch rm {name}"
        )
    return not state.has_saved_work and state.exit_code is None


def _worker_design(spec: JobSpec) -> object:
    """Who the workers are, and which of them share a node. How many nodes they get may change."""
    workers = spec.workers
    return workers and (workers.count, workers.recovery, workers.leader, workers.parts)


def _sweep_design(spec: JobSpec) -> object:
    """What the trials so far rest on. The rest of a sweep may change, such as `parallel`."""
    sweep = spec.sweep
    if not sweep:
        return None
    space = list(sweep.space.items())  # Its order decides which point a trial's number stands for.
    return sweep.job.command, space, sweep.metric, sweep.policy, sweep.seed, sweep.sampler


def already_ended(job: JobDirectory, state: State) -> str:
    how = "completed" if state.exit_code == 0 else f"ended with status {state.exit_code}"
    name, go_on = as_argument(job.path), ""
    if state.exit_code and state.good():
        go_on = f"`ckptorch resume {name}` tries again from its last checkpoint. "
    return f"Job {job.name!r} has already {how}. {go_on}To start it anew, first: ckptorch rm {name}"
