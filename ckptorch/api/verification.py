"""Reads every stored byte of a job's checkpoints."""

from collections.abc import Iterator

from ckptorch.errors import DamagedError
from ckptorch.files.ledger import Ledger
from ckptorch.record.jobdir import JobDirectory
from ckptorch.runtime.manifest import read_manifest
from ckptorch.store import Store


def verify(job: JobDirectory) -> Iterator[tuple[int, str | None]]:
    """Each kept checkpoint's number, with what is wrong with it. Safe beside a running job."""
    journal, store, ledger = job.journal(), Store(job.checkpoints), Ledger(job.path)
    for number in sorted({*journal.state.checkpoints, *store.numbers()}):
        try:
            known = read_manifest(store, number).files
            store.verify(number)
            for path, origin in ledger.origins.items():
                if origin and origin.original and path not in known:
                    for _ in ledger.contents(origin):
                        pass
        except DamagedError as error:
            journal.catch_up()
            if number in journal.state.checkpoints:  # Otherwise it expired meanwhile.
                yield number, str(error)
        else:
            yield number, None
