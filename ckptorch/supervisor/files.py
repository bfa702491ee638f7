"""Joins the rollback of a job's files to its journal."""

from functools import partial

from ckptorch.files.keeper import Touched
from ckptorch.record import events as e
from ckptorch.record.jobdir import JobDirectory
from ckptorch.record.journal import Journal
from ckptorch.record.state import State
from ckptorch.record.worker_layout import is_rank, whole_directory
from ckptorch.runtime.checkpoint import Checkpointer
from ckptorch.supervisor import retry

_MOST_LISTED = 100


def start_or_restore(checkpointer: Checkpointer, journal: Journal, checkpoint: int | None) -> None:
    state, report = journal.state, partial(_report, journal)
    choice = state.settled.choice if state.settled else None
    if not checkpoint:
        checkpointer.start(choice, report)
        return
    checkpointer.restore(
        choice,
        report,
        undisturbed=state.undisturbed == checkpoint,
        before_changes=lambda: journal.record(e.Restoring(checkpoint)),
    )


def drop_first_contents(checkpointer: Checkpointer, job: JobDirectory, state: State) -> None:
    """They are needed for as long as the job may still start again from its beginning."""
    run_s = min((kept.saved.run_s for kept in state.checkpoints.values()), default=0.0)
    if retry.may_switch_engine(state, job.spec, run_s):
        return
    if (
        is_rank(job.spec)
        and not Journal.at_a_glance(whole_directory(job.path)).state.has_saved_work
    ):
        return
    checkpointer.drop_first_contents(list(state.checkpoints))


def _report(journal: Journal, touched: Touched) -> None:
    undone, kept = touched.undone[:_MOST_LISTED], touched.kept[:_MOST_LISTED]
    unlisted = len(touched.undone) + len(touched.kept) - len(undone) - len(kept)
    aside = str(touched.aside) if touched.aside else None
    if undone or kept or aside:
        journal.record(e.RolledBack(tuple(undone), tuple(kept), unlisted, aside))
    if aside and (unknown := touched.unattributed[:_MOST_LISTED]):
        message = f"no record says who had changed {', '.join(unknown)}; look in {aside}"
        journal.record(e.Notice(message, warning=False))
