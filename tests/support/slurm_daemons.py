"""A real two-node SLURM cluster on loopback, run by an ordinary user."""

import getpass
import os
import socket

from support.daemons import Cluster

NODES = ("n1", "n2")

_CONFIG = """\
ClusterName=test
SlurmctldHost={host}({address})
SlurmctldPort={port}
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
SlurmUser={user}
SlurmdUser={user}
AuthType=auth/munge
# A requeued job waits until its old credential has expired.
AuthInfo=socket={dir}/munge.socket,cred_expire=5
StateSaveLocation={dir}/state
SlurmdSpoolDir={dir}/%n
SlurmctldPidFile={dir}/slurmctld.pid
SlurmdPidFile={dir}/%n.pid
SlurmctldLogFile={dir}/log/slurmctld.log
SlurmdLogFile={dir}/log/%n.log
MailProg=/bin/true
MpiDefault=none
# An ordinary user has no cgroups to manage.
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
JobAcctGatherType=jobacct_gather/none
# The nodes claim more CPUs than the machine has.
SlurmdParameters=config_overrides
ReturnToService=2
KillWait=10
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerType=sched/backfill
SchedulerParameters=bf_interval=1,sched_interval=1,batch_sched_delay=0,sched_min_interval=0
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
NodeName=DEFAULT CPUs={cpus} RealMemory=16000
{nodes}
PartitionName=DEFAULT Nodes=ALL MaxTime=60 PriorityTier=1
PartitionName=normal PreemptMode=OFF Default=YES
PartitionName=low PreemptMode=REQUEUE GraceTime={grace_s}
PartitionName=low0 PreemptMode=REQUEUE
PartitionName=high PreemptMode=OFF PriorityTier=10
"""

# SLURM's daemons can bind only to every address or to that of the host's name. Where that is not
# 127.0.0.1, they get a namespace in which the host is called localhost.
_AS_LOCALHOST = (
    *("unshare", "--map-current-user", "--uts", "--keep-caps", "sh", "-c"),
    'hostname localhost && exec setpriv --inh-caps=-all --ambient-caps=-all "$@"',
    "sh",
)


def _host_is_loopback():
    try:
        return socket.gethostbyname(socket.gethostname()) == "127.0.0.1"
    except OSError:
        return False


class SlurmCluster(Cluster):
    """Nodes n1 and n2, both in each partition. The daemons are `slurmctld`, `n1` and `n2`.

    normal  the default, never preempted
    low     requeued on preemption, after `grace_s`
    low0    requeued on preemption, at once
    high    preempts: `sbatch -p high -w n1 --exclusive --wrap 'sleep 5'`

    `settings` are further lines of slurm.conf; they override the defaults.
    """

    def __init__(self, *settings, grace_s=20, cpus=16):
        super().__init__()
        self._settings = settings
        self._grace_s = grace_s
        self._cpus = cpus

    def _start(self):
        prefix = () if _host_is_loopback() else _AS_LOCALHOST
        host = "localhost" if prefix else socket.gethostname().split(".")[0]
        nodes = [
            f"NodeName={node} NodeHostname={host} NodeAddr=127.0.0.1 Port={self._reserve_port()}"
            for node in NODES
        ]
        self._configure(host, "127.0.0.1", self._reserve_port(), nodes)
        self._start_munge()
        self._add_daemon("slurmctld", "slurmctld", "-D", "-i", prefix=prefix)
        for node in NODES:
            (self.dir / node).mkdir()
            self._add_daemon(node, "slurmd", "-D", "-N", node, prefix=prefix)
        self.wait_until(
            lambda: self._poll("sinfo", "-h", "-p", "normal", "-o", "%D %t") == "2 idle",
            "both nodes were idle",
        )
        self._cleanup.callback(self._cancel_jobs)

    def _configure(self, host, address, port, nodes):
        config = _CONFIG.format(
            host=host,
            address=address,
            port=port,
            user=getpass.getuser(),
            dir=self.dir,
            nodes="\n".join(nodes),
            cpus=self._cpus,
            grace_s=self._grace_s,
        )
        # SLURM complains to every client about a key that is given twice.
        overridden = {line.split("=")[0] for line in self._settings} - {"NodeName", "PartitionName"}
        lines = [line for line in config.splitlines() if line.split("=")[0] not in overridden]
        (self.dir / "slurm.conf").write_text("\n".join([*lines, *self._settings, ""]))
        # Left to itself, slurmd picks cgroup v2 and asks systemd for a scope.
        (self.dir / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
        (self.dir / "state").mkdir()
        self.env["SLURM_CONF"] = str(self.dir / "slurm.conf")

    def _start_munge(self, prefix=()):
        key = self.dir / "munge.key"
        key.touch(0o600)
        key.write_bytes(os.urandom(128))
        files = (f"--{kind}-file={self.dir}/munge.{kind}" for kind in ("key", "pid", "seed"))
        address = self.dir / "munge.socket"
        options = ("-F", "--force", "--origin=127.0.0.1", f"--socket={address}", *files)
        self._add_daemon("munged", "munged", *options, prefix=prefix)
        self.wait_until(lambda: self._poll("munge", "-n", "-S", address), "munge answered")

    def _cancel_jobs(self):
        """Jobs outlive slurmd, so they go first."""
        for name in self._commands.keys() - self._daemons.keys():
            self.start_daemon(name)

        def none_left():
            self._poll("scancel", "--user", getpass.getuser())
            return self._poll("squeue", "-h") == ""

        self.wait_until(none_left, "all jobs were cancelled")
