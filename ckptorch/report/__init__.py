"""One self-contained HTML page about a job: no scripts, and nothing fetched."""

from pathlib import Path

from ckptorch.api.status import statuses
from ckptorch.control.status import open_job
from ckptorch.record.journal import Journal
from ckptorch.report import sections
from ckptorch.report.history import History
from ckptorch.report.markup import page
from ckptorch.report.sweeps import sweep_sections
from ckptorch.sweep.results import Results


def job_report(path: Path) -> str:
    job, journal = open_job(path), Journal(path)
    events = journal.catch_up()
    (status,) = statuses([(job, journal)])
    if job.spec.sweep:
        return page(job.name, sweep_sections(status, Results(job)))
    history = History(events, status)
    # A section is None if it has nothing to say.
    return page(
        job.name,
        [
            sections.summary(status, history),
            sections.time_spent(history),
            sections.timeline(history),
            sections.checkpoint_costs(history),
            sections.workers(status),
            sections.faults(history),
            sections.allocations(history),
            sections.settings(job.spec, status),
        ],
    )
