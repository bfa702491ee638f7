"""A real two-node Grid Engine cluster, run by an ordinary user.

Grid Engine's daemons always listen on every address. So each node is a network namespace that is
connected only to the other, and the commands on the cluster's PATH enter the first node.
"""

import getpass
import os
import shlex

from support.daemons import Cluster
from support.needs import GRIDENGINE_PREFIX

NODES = ("n1", "n2")

_PROGRAMS = GRIDENGINE_PREFIX / "usr/lib/gridengine"
_DEFAULTS = GRIDENGINE_PREFIX / "usr/share/gridengine"
_COMMANDS = "qacct qalter qconf qdel qhold qhost qmod qrls qselect qstat qsub"

_HOSTS = "127.0.0.1 localhost\n10.0.0.1 n1\n10.0.0.2 n2\n"

# Runs as n1, and starts n2. Each writes its process id once its network is up.
_NETWORK = """\
PATH=$PATH:/usr/sbin:/sbin
mount --bind hosts /etc/hosts
up() {
  hostname n$1
  ip link set lo up
  ip address add 10.0.0.$1/24 dev to-peer
  ip link set to-peer up
  echo $$ >n$1.pid
  exec sleep infinity
}
if [ "$1" = n2 ]; then
  ip link add name to-peer type veth peer name to-peer netns $PPID
  up 2
fi
unshare --net --uts setpriv --pdeathsig=TERM sh -e "$0" n2 &
until [ -s n2.pid ]; do kill -0 $!; sleep 0.05; done
up 1
"""

# Debian's build loads its spooling library from /usr/lib/gridengine, wherever it runs from.
_AS_INSTALLED = (
    *("unshare", "--map-current-user", "--mount", "--keep-caps", "sh", "-c"),
    'mount -t overlay -o "lowerdir=$0:/usr/lib" overlay /usr/lib && exec "$@"',
    str(_PROGRAMS.parent),
    *("env", "LD_LIBRARY_PATH=/usr/lib/gridengine"),
)

_BOOTSTRAP = """\
admin_user {user}
default_domain none
ignore_fqdn true
spooling_method classic
spooling_lib libspoolc
spooling_params {dir}/default/common;{dir}/qmaster
binary_path {dir}/bin
qmaster_spool_dir {dir}/qmaster
security_mode none
listener_threads 2
worker_threads 2
scheduler_threads 1
"""


def _changed(text, changes):
    """Grid Engine's `name value` lines, with these values in place of theirs."""
    pairs = (line.split(None, 1) for line in text.replace("\\\n", "").splitlines())
    values = {pair[0]: pair[1] for pair in pairs if pair and not pair[0].startswith("#")}
    return "".join(f"{name} {value}\n" for name, value in (values | changes).items())


class GridEngineCluster(Cluster):
    """Nodes n1 and n2, both in each queue. The daemons are `qmaster`, `n1` and `n2`.

    all.q    has no time limit, and is tried first
    short.q  has an h_rt of 10 minutes

    The parallel environment `smp` keeps a job's slots on one node, and `mpi` spreads them. The
    project is `physics`. `settings` are lines of the global configuration, as in `qconf -sconf`.
    """

    def __init__(self, *settings):
        super().__init__()
        self._settings = dict(line.split(None, 1) for line in settings)

    def configure(self, option, text, **changes):
        """Hand `text`, with some values changed, to an option of qconf that reads a file."""
        path = self.dir / "request"
        path.write_text(_changed(text, changes) if changes else text)
        self.run("qconf", option, path)

    def delete_jobs(self):
        """Empty the queue. Jobs would outlive sge_execd."""
        for name in [name for name in self._commands if name not in self._daemons]:
            self.start_daemon(name)

        def none_left():
            self._poll("qdel", "-u", getpass.getuser())
            return self._poll("qstat") == ""

        self.wait_until(none_left, "all jobs were deleted")

    def stop_daemon(self, name):
        self._daemons[name].kill()  # The qmaster takes 10 seconds over an orderly end.
        super().stop_daemon(name)

    def _start(self):
        self.env.update(
            SGE_ROOT=str(self.dir),
            SGE_CELL="default",
            SGE_QMASTER_PORT="6444",
            SGE_EXECD_PORT="6445",
            PATH=f"{self.dir}/bin:{os.environ['PATH']}",
        )
        self._start_network()
        self._write_commands()
        self._create_cell()
        self._add_grid_daemon("qmaster", "sge_qmaster", *self._on("n1"), *_AS_INSTALLED)
        self.wait_until(lambda: self._poll("qconf", "-sh"), "the qmaster answered")
        self._configure_queues()
        for node in NODES:
            self._add_grid_daemon(node, "sge_execd", *self._on(node))
        self.wait_until(
            lambda: self._poll("qselect", "-qs", "u") is None and self._poll("qselect"),
            "both nodes were up",
        )
        self._cleanup.callback(self.delete_jobs)

    def _start_network(self):
        (self.dir / "hosts").write_text(_HOSTS)
        (self.dir / "network.sh").write_text(_NETWORK)
        unshare = ("unshare", "--map-current-user", "--keep-caps", "--net", "--uts", "--mount")
        self._add_daemon("network", "sh", "-e", "network.sh", prefix=unshare)
        ready = self.dir / "n1.pid"
        self.wait_until(lambda: ready.exists() and ready.read_text(), "the network was up")

    def _on(self, node):
        """A program that runs the rest of its arguments on a node."""
        pid = (self.dir / f"{node}.pid").read_text().strip()
        namespaces = ("--user", "--net", "--uts", "--mount")
        return ("nsenter", f"--target={pid}", "--preserve-credentials", *namespaces)

    def _write_commands(self):
        (self.dir / "bin").mkdir()
        (self.dir / "bin/sge_shepherd").symlink_to(_PROGRAMS / "sge_shepherd")
        # Jobs are told of bin/ARCHITECTURE, in SGE_BINARY_PATH.
        (self.dir / "bin" / self.run(_DEFAULTS / "util/arch").stdout.strip()).symlink_to(".")
        for name in _COMMANDS.split():
            program = shlex.quote(str(_PROGRAMS / name))
            path = self.dir / "bin" / name
            path.write_text(
                "#!/bin/sh\n"
                f'[ /etc/hosts -ef {self.dir}/hosts ] && exec {program} "$@"\n'
                f'exec {shlex.join(self._on("n1"))} env --chdir="$PWD" {program} "$@"\n'
            )
            path.chmod(0o755)

    def _create_cell(self):
        common = self.dir / "default/common"
        for directory in (common, self.dir / "qmaster", self.dir / "execd", self.dir / "tmp"):
            directory.mkdir(parents=True)
        (common / "bootstrap").write_text(_BOOTSTRAP.format(dir=self.dir, user=getpass.getuser()))
        (common / "act_qmaster").write_text("n1\n")
        settings = {
            "execd_spool_dir": self.dir / "execd",
            "mailer": "/bin/true",
            "min_uid": 1,
            "min_gid": 1,
            "load_report_time": "00:00:02",
            "loglevel": "log_info",
            # As at a real site, jobs get none of the variables of whoever started the daemons.
            "execd_params": "INHERIT_ENV=false",
        }
        text = _changed(
            (_DEFAULTS / "default-configuration").read_text(), settings | self._settings
        )
        (self.dir / "global").write_text(text)
        spool = (*self._on("n1"), *_AS_INSTALLED)
        places = f"{common};{self.dir}/qmaster"
        self.run(*spool, _PROGRAMS / "spoolinit", "classic", "libspoolc", places, "init")
        for kind, source in {
            "configuration": self.dir / "global",
            "complexes": _DEFAULTS / "util/resources/centry",
            "usersets": _DEFAULTS / "util/resources/usersets",
            "managers": getpass.getuser(),
        }.items():
            self.run(*spool, _PROGRAMS / "spooldefaults.bin", kind, source)

    def _add_grid_daemon(self, name, program, *prefix):
        in_foreground = ("env", "SGE_ND=1")
        self._add_daemon(name, str(_PROGRAMS / program), prefix=(*prefix, *in_foreground))

    def _configure_queues(self):
        self.run("qconf", "-ah", "n2")
        self.run("qconf", "-as", ",".join(NODES))
        quick = {"schedule_interval": "0:0:1", "flush_submit_sec": 1, "flush_finish_sec": 1}
        self.configure("-Msconf", self.run("qconf", "-ssconf").stdout, **quick)
        self.configure("-Aprj", "name physics\noticket 0\nfshare 0\nacl NONE\nxacl NONE\n")
        smp = (_DEFAULTS / "util/resources/pe/smp").read_text()
        for name, rule in (("smp", "$pe_slots"), ("mpi", "$round_robin")):
            self.configure("-Ap", smp, pe_name=name, allocation_rule=rule)
        template = self.run("qconf", "-sq").stdout
        shared = {
            "hostlist": " ".join(NODES),
            "slots": 16,
            "load_thresholds": "NONE",
            "pe_list": "smp mpi",
            "tmpdir": self.dir / "tmp",
        }
        self.configure("-Aq", template, qname="all.q", **shared)
        self.configure("-Aq", template, qname="short.q", h_rt="0:10:0", seq_no=1, **shared)
