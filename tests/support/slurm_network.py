"""A real SLURM cluster whose nodes each have a network stack of their own, run by an ordinary user.

    with NetworkedSlurmCluster(nodes=3) as cluster:
        user = NetworkedUser(directory, cluster)

The head and the nodes are namespaces, connected only to each other. They share the file system,
but for /dev/shm and `cluster.scratch`. They also share the kernel, and so its boot id.
"""

import re
import shutil
import subprocess
from contextlib import suppress
from pathlib import Path

import pytest

from support.needs import require
from support.slurm_daemons import SlurmCluster
from support.slurm_jobs import COMMAND, SlurmUser

_MACHINES = (
    *("unshare", "--map-current-user", "--keep-caps", "--net", "--uts", "--mount"),
    *("bash", "-e", Path(__file__).with_suffix(".sh")),
)

# Entering a mount namespace loses the working directory. The exec loses the capabilities.
_ENTER = (
    'read -r pid <"$0" && exec {nsenter} --target="$pid" --preserve-credentials {namespaces}'
    ' {env} --chdir="$PWD" "$@"'
)


class NetworkedSlurmCluster(SlurmCluster):
    """`nodes` are n1, n2 and so on. Partitions, `settings` and `options` are as in `SlurmCluster`.

    `scratch` is where each node has its own disk, and `disk(node)` is where the test sees that.
    """

    def __init__(self, *settings, nodes=5, **options):
        super().__init__(*settings, **options)
        self.nodes = tuple(f"n{number + 1}" for number in range(nodes))

    @property
    def scratch(self):
        return self.dir / "scratch"

    def disk(self, node):
        return self.dir / "disks" / node

    def address(self, node):
        return f"10.0.0.{254 if node == 'head' else self.nodes.index(node) + 1}"

    def prefix(self, node="head"):
        """A program that runs the rest of its arguments on a node, without capabilities."""
        script = _ENTER.format(
            nsenter=shutil.which("nsenter"),
            env=shutil.which("env"),
            namespaces="--user --net --uts --mount" + ("" if node == "head" else " --ipc --pid"),
        )
        return ["/bin/sh", "-c", script, str(self.dir / f"{node}.init")]

    def run(self, *argv, node="head", **options):
        return super().run(*self.prefix(node), *argv, **options)

    def unplug(self, node):
        """Its processes go on, and SLURM is not told."""
        self._order(f"ip link set {node} down")

    def block(self, node, other):
        """From now on, `node` can send nothing to `other`."""
        inside = f"nsenter --net=/proc/{(self.dir / f'{node}.init').read_text().strip()}/ns/net"
        self._order(f"{inside} ip route add prohibit {self.address(other)}")

    def power_off(self, node):
        """Its processes and its disk are lost. Neither their peers nor SLURM are told."""
        if not self._is_on(node):
            return
        self.unplug(node)
        self._order(f"halt {node}")
        if node in self._daemons:
            self.stop_daemon(node)
        # The sandboxes of jobs leave folders that not even their owner may enter.
        subprocess.run(["chmod", "-R", "u+rwX", self.disk(node)], check=True)
        shutil.rmtree(self.disk(node))
        self.disk(node).mkdir()

    def mark_down(self, node):
        """Tell SLURM at once what it would find out after SlurmdTimeout."""
        self.run("scontrol", "update", f"NodeName={node}", "State=DOWN", "Reason=lost")

    def power_on(self, node):
        """Boot it, or plug it in again with its processes as they are. `only_on` still holds."""
        self._order(f"ip link set {node} up" if self._is_on(node) else f"boot {node}")
        if node in self._daemons:
            self.stop_daemon(node)
        # A slurmd that starts reports to slurmctld, which then takes the node back.
        before = self._slurmd_start(node)
        self.wait_until(lambda: self._poll("date", "+%FT%T") != before, "the next second")
        self.start_daemon(node)
        self.wait_until(
            lambda: (
                self._slurmd_start(node) != before
                and not re.search("DOWN|NOT_RESPONDING", self._shown(node, "State"))
            ),
            f"{node} was in service",
        )

    def only_on(self, *nodes):
        """From now on jobs start only on these nodes. Those that run elsewhere go on."""
        if others := [node for node in self.nodes if node not in nodes]:
            self.run(
                "scontrol", "update", f"NodeName={','.join(others)}", "State=DRAIN", "Reason=spare"
            )
        for node in nodes:
            if "DRAIN" in self._shown(node, "State"):
                self.run("scontrol", "update", f"NodeName={node}", "State=UNDRAIN")

    def _start(self):
        self._start_machines()
        nodes = [f"NodeName={node} NodeAddr={self.address(node)}" for node in self.nodes]
        self._configure("head", self.address("head"), 6817, nodes)
        self._start_munge(self.prefix())
        self._add_daemon("slurmctld", "slurmctld", "-D", "-i", prefix=self.prefix())
        for node in self.nodes:
            self.disk(node).mkdir()
            (self.dir / node).mkdir()
            self._order(f"boot {node}")
        self.wait_until(lambda: self._poll("sinfo"), "slurmctld answered")
        for node in self.nodes:
            self._add_daemon(node, "slurmd", "-D", "-N", node, prefix=self.prefix(node))
        idle = f"{len(self.nodes)} idle"
        self.wait_until(
            lambda: self._poll("sinfo", "-h", "-p", "normal", "-o", "%D %t") == idle,
            "all nodes were idle",
        )

    def _start_machines(self):
        self.scratch.mkdir()
        (self.dir / "disks").mkdir()
        hosts = "".join(f"{self.address(name)} {name}\n" for name in ("head", *self.nodes))
        (self.dir / "hosts").write_text(f"127.0.0.1 localhost\n{hosts}")
        services = Path("/etc/nsswitch.conf").read_text()
        (self.dir / "nsswitch.conf").write_text(re.sub("(?m)^hosts:.*", "hosts: files", services))
        with open(self.dir / "log" / "machines.out", "ab") as log:
            self._machines = subprocess.Popen(
                _MACHINES,
                cwd=self.dir,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                bufsize=0,
                start_new_session=True,
            )
        self._cleanup.callback(self._stop_machines)
        self._order("true")

    def _stop_machines(self):
        for daemon in self._daemons.values():
            daemon.kill()  # An orderly end would wait for nodes that do not answer.
        self._machines.communicate()

    def _order(self, command):
        """Have slurm_network.sh run a command."""
        with suppress(BrokenPipeError):
            self._machines.stdin.write(f"{command}\n".encode())
        assert self._machines.stdout.readline(), f"{command} failed\n{self.logs()}"

    def _is_on(self, node):
        return (self.dir / f"{node}.init").exists()

    def _shown(self, node, field):
        return re.search(rf"\b{field}=(\S+)", self.run("scontrol", "show", "node", node).stdout)[1]

    def _slurmd_start(self, node):
        return self._shown(node, "SlurmdStartTime")


class NetworkedUser(SlurmUser):
    """Works on the head. Jobs have their scratch on the nodes' own disks."""

    def __init__(self, root, cluster):
        super().__init__(root, cluster)
        self.prefix = cluster.prefix()

    def write_job(self, command=COMMAND, name="job", **keys):
        keys["checkpoint"] = {"scratch": self.cluster.scratch, **keys.get("checkpoint", {})}
        return super().write_job(command, name, **keys)


@pytest.fixture
def networked_user(tmp_path):
    """A `NetworkedUser` of a five-node cluster that is this test's alone."""
    require("slurm")
    with NetworkedSlurmCluster() as cluster:
        user = NetworkedUser(tmp_path / "user", cluster)
        yield user
        user.lose_node()
