"""Runs the program as a job would run, but under no engine."""

import signal
import time
from contextlib import closing, suppress

import psutil

from ckptorch.base.processes import wait_until
from ckptorch.check.outputs import Output, Outputs
from ckptorch.check.run import Order, Run
from ckptorch.record.jobdir import JobDirectory
from ckptorch.runtime import environment, program
from ckptorch.runtime.scratch import Scratch, scratch_path
from ckptorch.runtime.stage import JobStage
from ckptorch.sandbox.container import Container
from ckptorch.sdk import registry
from ckptorch.sdk.engine import STATE_VARIABLE, Installation

_LOOK_EVERY_S = 0.2


def run_plainly(job: JobDirectory, order: Order, outputs: Outputs) -> Run:
    """Its stops only suspend it, which brings out whatever it writes that depends on the clock."""
    env = environment.prepare(job.spec)
    program.check_runnable(job.spec, env.variables)
    run, seen = Run(), dict[str, Output]()

    def let_run(seconds: float) -> bool:
        """Whether it has ended."""
        nonlocal seen
        end, nap_s = time.monotonic() + seconds, _LOOK_EVERY_S
        while (left_s := end - time.monotonic()) > 0:
            if wait_until(lambda: stage.exit_status() is not None, min(left_s, nap_s)):
                return True
            looked, before, seen = time.monotonic(), seen, outputs.read()
            run.rewritten |= {name for name in before if not _has_only_grown(name, before, seen)}
            nap_s = max(_LOOK_EVERY_S, 10 * (time.monotonic() - looked))
        return False

    with Scratch(scratch_path(job)) as scratch, closing(Container(namespaces=False)) as container:
        stage = JobStage(job, Installation("", ""), env, scratch, container, lambda _: None)
        variables = {"LD_PRELOAD": env.variables.get("LD_PRELOAD", "")}
        if not registry.images_processes(job.spec.engine):
            stage.state_dir.mkdir()
            variables[STATE_VARIABLE] = str(stage.state_dir)
        stage.launch(env=variables)
        began, stops = time.monotonic(), 0
        while stops < order.stops and not let_run(order.slice_s):
            _suspend(container.processes(), order.stop_s)
            stops += 1
        let_run(order.last_s)
        run.elapsed_s = time.monotonic() - began
        run.run_s = run.elapsed_s - stops * order.stop_s
        if (status := stage.exit_status()) is not None:
            run.status = status if status >= 0 else 128 - status
    return run


def _has_only_grown(name: str, before: dict[str, Output], now: dict[str, Output]) -> bool:
    return name in now and now[name].head.startswith(before[name].head)


def _suspend(processes: list[psutil.Process], seconds: float) -> None:
    for number, wait_s in ((signal.SIGSTOP, seconds), (signal.SIGCONT, 0)):
        for process in processes:
            with suppress(psutil.Error):
                process.send_signal(number)
        time.sleep(wait_s)
