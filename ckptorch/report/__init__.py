"""`ckptorch report`: one HTML page about a job or a sweep, with no scripts and nothing fetched."""

from pathlib import Path

from ckptorch.api.status import statuses
from ckptorch.control.status import open_job
from ckptorch.record.journal import Journal
from ckptorch.report.history import History
from ckptorch.report.markup import page
from ckptorch.report.sections import job_sections, sweep_sections
from ckptorch.sweep.results import Results


def job_report(path: Path) -> str:
    job, journal = open_job(path), Journal(path)
    events = journal.catch_up()
    (status,) = statuses([(job, journal)])
    if job.spec.sweep:
        return page(job.name, sweep_sections(status, Results(job)))
    return page(job.name, job_sections(job.spec, status, History(events, status)))
