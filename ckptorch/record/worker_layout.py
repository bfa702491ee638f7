"""Who the members of a job are, where their files lie, and what each is told."""

from contextlib import suppress
from pathlib import Path

from ckptorch.record.jobdir import JobDirectory
from ckptorch.sdk import registry
from ckptorch.spec.model import JobSpec, Workers

LEADER = "leader"
LEADERS_GRACE_S = 10.0
"""How long the leader may outlast the workers, to write what it has gathered."""
DEATH_NOTICE_S = 1.0
"""How long to wait for news of a death: it makes the peers fail, and that may be seen first."""
MASTER_FILE = "master"

# Below the ports that Linux hands out by itself.
_PORTS = range(20000, 32000)
_PORT_ON_PRIVATE_NETWORK = 29500
_PART = "part-"


def is_one_image(spec: JobSpec) -> bool:
    """Whether several workers are saved as one: a group on one node, or one part of a larger."""
    return _is_imaged_group(spec) and not has_parts(spec)


def has_parts(spec: JobSpec) -> bool:
    """Whether this is a group that is saved as one image for each node that it began on."""
    workers = spec.workers
    return _is_imaged_group(spec) and bool(workers and workers.parts > 1 and not workers.member)


def is_part(spec: JobSpec) -> bool:
    return _is_imaged_group(spec) and is_member(spec)


def _is_imaged_group(spec: JobSpec) -> bool:
    is_group = spec.workers is not None and spec.workers.recovery == "group"
    return is_group and registry.images_processes(spec.engine)


def has_own_members(spec: JobSpec) -> bool:
    """Whether each worker, or each part, is a job of its own."""
    return spec.workers is not None and not spec.workers.member and not is_one_image(spec)


def is_member(spec: JobSpec) -> bool:
    """Whether this is the job of one worker or part."""
    return spec.workers is not None and spec.workers.member is not None


def is_rank(spec: JobSpec) -> bool:
    """Whether this is the job of one worker or part that recovers together with the others."""
    return is_member(spec) and spec.workers is not None and spec.workers.recovery == "group"


def ranks(workers: Workers) -> list[str]:
    return [str(rank) for rank in range(workers.count)]


def members(workers: Workers) -> list[str]:
    """In the order in which they start."""
    return [*[LEADER] * bool(workers.leader), *ranks(workers)]


def parts(workers: Workers) -> list[str]:
    return [f"{_PART}{number}" for number in range(workers.parts)]


def part_of(workers: Workers, member: str) -> str:
    return f"{_PART}{node_of(workers, member)}"


def part_number(spec: JobSpec) -> int:
    assert spec.workers and spec.workers.member
    return int(spec.workers.member.removeprefix(_PART))


def members_in_image(workers: Workers) -> list[str]:
    return [each for each in members(workers) if workers.member in (None, part_of(workers, each))]


def member_directory(directory: Path, member: str) -> Path:
    return directory / "workers" / member


def whole_directory(member: Path) -> Path:
    return member.parents[1]


def link_logs(job: JobDirectory, rank: str = "0") -> None:
    """The job's own output is that of its first rank."""
    for log in (job.stdout, job.stderr):
        with suppress(FileExistsError):
            log.symlink_to(member_directory(Path(), rank) / log.name)


def link_logs_of_parts(job: JobDirectory, workers: Workers) -> None:
    """A worker's logs are rolled back with its part, and so lie in that part's directory."""
    link_logs(job)
    for member in members(workers):
        logs = member_directory(Path(part_of(workers, member)), member)
        with suppress(FileExistsError):
            member_directory(job.path, member).symlink_to(logs)


def master_port(job: JobDirectory) -> int:
    """It never changes, since restored processes keep their environment."""
    if is_part(job.spec):
        return _PORT_ON_PRIVATE_NETWORK
    return _PORTS[int(job.id, 16) % len(_PORTS)]


def node_of(workers: Workers, member: str) -> int:
    return 0 if member == LEADER else int(member) * workers.parts // workers.count


def variables(job: JobDirectory, workers: Workers, member: str, master: str) -> dict[str, str]:
    shared = {
        "WORLD_SIZE": str(workers.count),
        "MASTER_ADDR": master,
        "MASTER_PORT": str(master_port(job)),
    }
    if member == LEADER:
        return shared
    beside = [rank for rank in ranks(workers) if node_of(workers, rank) == node_of(workers, member)]
    return shared | {"RANK": member, "LOCAL_RANK": str(beside.index(member))}
