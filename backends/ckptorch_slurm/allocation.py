"""The SLURM job that this process runs in: when it ends, why, and how it gets to run again."""

import atexit
import math
import os
import random
import signal
import threading
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import psutil

from ckptorch.sdk import Ending, Outlook, SchedulerError, Submission, batch, wait_until
from ckptorch_slurm import controller, sbatch, site
from ckptorch_slurm.controller import Record, run
from ckptorch_slurm.options import SlurmOptions

# Short, because a query may hold up a save.
_QUERY_TIMEOUT_S = 10.0
# A controller that is down enforces no time limit, so there is time to wait for it.
_OUTAGE_S = 15 * 60.0
_IDLE_POLL_S = 120.0
_UNKNOWN_GRACE_POLL_S = 15.0
_SHORTEST_POLL_S = 2.0
_LONGEST_HALT_S = 60.0

# What may have been on sbatch's command line, as far as a job can find out.
_INHERITED = {
    "SLURM_JOB_NAME": "--job-name",
    "SLURM_JOB_PARTITION": "--partition",
    "SLURM_JOB_ACCOUNT": "--account",
    "SLURM_JOB_QOS": "--qos",
    "SLURM_NTASKS": "--ntasks",
    "SLURM_CPUS_PER_TASK": "--cpus-per-task",
    "SLURM_MEM_PER_NODE": "--mem",
    "SLURM_MEM_PER_CPU": "--mem-per-cpu",
    "SLURM_GPUS": "--gpus",
}


class SlurmAllocation:
    jitter_s = 5.0

    def __init__(self) -> None:
        env = os.environ
        task, array = env.get("SLURM_ARRAY_TASK_ID"), env.get("SLURM_ARRAY_JOB_ID")
        self.task = int(task) if task and array else None
        self.node = env.get("SLURMD_NODENAME")
        self._id = env["SLURM_JOB_ID"] if self.task is None else f"{array}_{task}"
        self._restarts = int(env.get("SLURM_RESTART_COUNT") or 0)
        self._own_script = OwnScript.around_this_process()
        self._running: Record | None = None
        """The job as it was last seen running."""
        self._latest: Record | None = None
        self._ending: Ending | None = None
        self._grace_s: float | None = None
        """None while unknown; 0 also where there is no preemption."""
        self._asked_for_grace = False
        self._lock = threading.Lock()

    @property
    def id(self) -> str:
        return self._latest.marked_id if self._latest else self._id

    def outlook(self) -> Outlook:
        try:
            record = self._refresh()
        except SchedulerError:
            # Newer versions give the end as it was at the start.
            end = None if self._latest else os.environ.get("SLURM_JOB_END_TIME")
            remaining_s = int(end) - time.time() if end and end.isdigit() else None
            return Outlook(remaining_s, self._ending, self._poll_s(), unknown=True)
        if self._ending:
            self._requeue_before_kill(record)
            return Outlook(ending=self._ending, signals_job=True)
        remaining_s = record.ends - time.time() if record.ends else None
        self._learn_grace(record)
        return Outlook(remaining_s, next_poll_s=self._poll_s(), notice=record.is_preempted)

    def nodes(self) -> list[str]:
        names = run("scontrol", "show", "hostnames", os.environ["SLURM_JOB_NODELIST"]).split()
        return sorted(names, key=lambda name: name != self.node)

    def step(self, node: str) -> list[str]:
        # As under torchrun, workers share all that the job has on their node.
        sharing = ["--overlap", "--whole", "--cpu-bind=none"]
        plain = ["--quiet", "--mpi=none", "--export=ALL"]
        return ["srun", *sharing, *plain, "--nodes=1", "--ntasks=1", f"--nodelist={node}"]

    def requeue(self, submission: Submission) -> str:
        may_requeue = "--no-requeue" not in SlurmOptions.of(submission.spec).options
        if not (may_requeue and batch.retry(self._requeue_in_place, _OUTAGE_S)):
            return self._submit_anew(submission)
        self._renew_request(submission)
        if self._own_script:
            self._own_script.halt_at_exit()
        return self.id

    def _refresh(self) -> Record:
        record = controller.find([self._id], _QUERY_TIMEOUT_S).get(self._id)
        if not record:
            raise SchedulerError(f"SLURM no longer knows job {self._id}.")
        with self._lock:
            self._latest = record
            self._ending = self._ending or self._why_ending(record)
            if not self._ending:
                self._running = record
        return record

    def _why_ending(self, record: Record) -> Ending | None:
        """Every end brings the same signals, and the state COMPLETING hides which it is."""
        if record.restarts > self._restarts or record.state in ("NODE_FAIL", "PREEMPTED"):
            return "evicted"
        if record.state != "COMPLETING" and not record.is_over:
            return None
        if record.reason == "TimeLimit" and not record.is_preempted:
            return "expired"
        if record.is_preempted and (record.ends or 0) >= self._end_of_grace(record):
            return "evicted"
        return "evicted" if record.reason == "NodeDown" else "cancelled"

    def _end_of_grace(self, record: Record) -> float:
        """A preempted job that ends sooner was cancelled by somebody."""
        if self._running and self._running.is_preempted:
            return self._running.ends or 0
        usual = (record.preempted or 0) + (self._grace_s or 0)
        return min(usual, (self._running and self._running.ends) or usual)

    def _learn_grace(self, record: Record) -> None:
        if not self._asked_for_grace:
            self._asked_for_grace = True
            with suppress(SchedulerError):
                self._grace_s = site.grace_s(record.partition, record.qos) or 0.0

    def _poll_s(self) -> float:
        """Often enough to leave most of the grace time for the save; never in step with others."""
        pace_s = _UNKNOWN_GRACE_POLL_S if self._grace_s is None else _IDLE_POLL_S
        if self._grace_s:
            pace_s = min(max(self._grace_s / 4, _SHORTEST_POLL_S), _IDLE_POLL_S)
        return pace_s * random.uniform(0.7, 1.1)

    def _requeue_before_kill(self, record: Record) -> None:
        """KILL follows within seconds, and may come before this process gets to ask."""
        if self._ending != "cancelled" and record.restarts == self._restarts and record.may_requeue:
            with suppress(SchedulerError):
                controller.requeue(self._id, only_if_running=False)

    def _requeue_in_place(self) -> bool:
        """False if the job cannot be requeued, and has to be submitted anew."""
        try:
            record = self._refresh()
            if record.restarts == self._restarts and self._ending != "cancelled":
                if not record.may_requeue:
                    controller.update(self._id, Requeue=1)  # Where JobRequeue=0.
                controller.requeue(self._id, only_if_running=not self._ending)
                record = self._refresh()  # It reports success even if it found the job ending.
        except SchedulerError as error:
            if error.transient:
                raise
            with suppress(SchedulerError):
                self._refresh()  # SLURM may have requeued it meanwhile.
        return self._latest is not None and self._latest.restarts > self._restarts

    def _renew_request(self, submission: Submission) -> None:
        """A limit that backfill has cut stays cut. A user may raise it only on a pending job."""
        most, least = sbatch.time_limits(submission)
        granted = self._minutes_granted()
        with suppress(SchedulerError):
            if most and (least or (granted and granted < most)):
                controller.update(self._id, TimeLimit=most)
        with suppress(SchedulerError):
            if least and SlurmOptions.of(submission.spec).time_min_s == "auto":
                controller.update(self._id, TimeMin=least)
        with suppress(SchedulerError):
            if excluded := self._nodes_to_exclude(submission):
                controller.update(self._id, ExcNodeList=",".join(excluded))

    def _minutes_granted(self) -> int | None:
        job = self._running
        if job and job.started and job.ends and not job.is_preempted:
            return math.ceil((job.ends - job.started) / 60)
        return None

    def _nodes_to_exclude(self, submission: Submission) -> list[str]:
        if not (submission.avoid_hosts and self._latest):
            return list(submission.avoid_hosts)
        partitions = SlurmOptions.of(submission.spec).partition or self._latest.partition
        return site.nodes_to_exclude(self._id, partitions, submission.avoid_hosts)

    def _submit_anew(self, submission: Submission) -> str:
        with suppress(SchedulerError):
            self._refresh()
        if self._ending == "cancelled":
            raise SchedulerError("it was cancelled.")
        if self._latest and not self._latest.is_batch:
            raise SchedulerError("this is an interactive allocation.")
        excluded = list(submission.avoid_hosts)
        with suppress(SchedulerError):
            excluded = self._nodes_to_exclude(submission)
        options = [f"--dependency=afterany:{self._id}", *sbatch.exclusion(excluded)]
        most, least = sbatch.time_limits(submission)
        if minutes := most or (not least and self._minutes_granted()):
            options.append(f"--time={minutes}")
        if not self._own_script:
            new = sbatch.for_job(replace(submission, avoid_hosts=()), options)
            new = replace(new, options=(*_inherited_options(os.environ), *new.options))
            return sbatch.submit(submission, new, _OUTAGE_S)
        if self.task is not None:
            options.append(f"--array={self.task}")
        new_id = self._own_script.submit_again(submission, options)
        self._own_script.halt_at_exit(cancel=self._id)
        return new_id


def _inherited_options(env: Mapping[str, str]) -> list[str]:
    return [f"{option}={env[name]}" for name, option in _INHERITED.items() if env.get(name)]


class OwnScript:
    """A user's own batch script, in which `ckptorch run` is one line among others."""

    def __init__(self, shell: psutil.Process) -> None:
        self._shell = shell

    @classmethod
    def around_this_process(cls) -> "OwnScript | None":
        """None also if the script has replaced itself with this process."""
        with suppress(psutil.Error):
            for parent in reversed(psutil.Process().parents()):
                with suppress(psutil.Error):
                    if any(map(_is_spooled_script, parent.cmdline()[:3])):
                        return cls(parent)
        return None

    def submit_again(self, submission: Submission, options: list[str]) -> str:
        try:
            env, argv = self._shell.environ(), self._shell.cmdline()
            position = next(i for i, word in enumerate(argv) if _is_spooled_script(word))
            text = os.fsdecode(Path(argv[position]).read_bytes())
        except (psutil.Error, OSError, StopIteration) as error:
            raise SchedulerError("its batch script is gone, so submit that again.") from error
        script = sbatch.Script((*_inherited_options(env), *options), text)
        arguments, cwd = argv[position + 1 :], env.get("SLURM_SUBMIT_DIR")
        return sbatch.submit(submission, script, _OUTAGE_S, arguments, env, cwd)

    def halt_at_exit(self, cancel: str | None = None) -> None:
        """Keep the script's next lines from running on unfinished work, until SLURM ends it."""
        atexit.register(self._halt, cancel)

    def _halt(self, cancel: str | None) -> None:
        # SLURM signals children first. Had this process died of it, the shell would go on.
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        parent = os.getppid()
        with suppress(SchedulerError):
            if cancel:
                controller.cancel(cancel)
            wait_until(lambda: os.getppid() != parent, _LONGEST_HALT_S, longest_nap=0.1)


def _is_spooled_script(word: str) -> bool:
    return word.endswith("/slurm_script")
