"""A real personal HTCondor pool on loopback, run by an ordinary user."""

import getpass
import secrets

from support.daemons import Cluster

_CONFIG = """\
RELEASE_DIR = /usr
LIBEXEC = /usr/libexec/condor
LOCAL_DIR = {dir}
LOG = {dir}/log
SPOOL = {dir}/spool
EXECUTE = {dir}/execute
LOCK = {dir}/run
RUN = {dir}/run
FS_LOCAL_DIR = {dir}/run
LOCAL_CONFIG_FILE =
LOCAL_CONFIG_DIR =
DAEMON_LIST = MASTER COLLECTOR NEGOTIATOR SCHEDD STARTD

# Loopback only, and no reports to anyone.
CONDOR_HOST = 127.0.0.1
COLLECTOR_HOST = 127.0.0.1:{port}
SHARED_PORT_PORT = {port}
NETWORK_INTERFACE = 127.0.0.1
BIND_ALL_INTERFACES = False
ENABLE_IPV6 = False
CONDOR_DEVELOPERS = NONE
CONDOR_DEVELOPERS_COLLECTOR = NONE
MAIL = /bin/true

SEC_DEFAULT_AUTHENTICATION = REQUIRED
SEC_DEFAULT_AUTHENTICATION_METHODS = FS, IDTOKENS
SEC_PASSWORD_DIRECTORY = {dir}/keys
SEC_TOKEN_POOL_SIGNING_KEY_FILE = {dir}/keys/POOL
SEC_TOKEN_DIRECTORY = {dir}/tokens
SEC_TOKEN_SYSTEM_DIRECTORY = {dir}/tokens
TRUST_DOMAIN = 127.0.0.1
ALLOW_READ = *
ALLOW_WRITE = {user}@* condor@*
ALLOW_DAEMON = $(ALLOW_WRITE)
ALLOW_NEGOTIATOR = $(ALLOW_WRITE)
ALLOW_ADMINISTRATOR = $(ALLOW_WRITE)

# Claim more than the machine has, and probe for nothing.
NUM_CPUS = 16
MEMORY = 16000
BASE_CGROUP =
DOCKER =
JAVA =
SINGULARITY =
STARTD_DETECT_GPUS =
ENABLE_URL_TRANSFERS = False
RUNBENCHMARKS = False
USER_JOB_WRAPPER = {dir}/job-wrapper

# React in seconds, not minutes.
NEGOTIATOR_INTERVAL = 2
NEGOTIATOR_CYCLE_DELAY = 1
NEGOTIATOR_MIN_INTERVAL = 1
SCHEDD_INTERVAL = 2
SCHEDD_MIN_INTERVAL = 1
UPDATE_INTERVAL = 2
POLLING_INTERVAL = 1
PERIODIC_EXPR_INTERVAL = 1
SHADOW_QUEUE_UPDATE_INTERVAL = 2
STARTER_UPDATE_INTERVAL = 2
SHUTDOWN_GRACEFUL_TIMEOUT = 5
# But a vacated job has all the time that it needs to save.
SHADOW.SHUTDOWN_GRACEFUL_TIMEOUT = 120
STARTER.SHUTDOWN_GRACEFUL_TIMEOUT = 120
"""

# A job that asks for file transfer runs as on another machine, which has the system's programs
# and nothing of the submitter's: no home, no checkout, no virtual environment, and a new /tmp.
_JOB_WRAPPER = """\
#!/bin/sh -e
grep -q '^ShouldTransferFiles = "YES"' "$_CONDOR_JOB_AD" || exec "$@"
if [ "$1" != hidden ]; then exec unshare -Ucm --keep-caps "$0" hidden "$@"; fi
shift
for path in /src /opt/libraries /opt/criu /home /usr/local /tmp; do
  if [ -d $path ]; then mount -t tmpfs tmpfs $path; fi
done
mkdir -p "$_CONDOR_SCRATCH_DIR"
mount --no-canonicalize --bind . "$_CONDOR_SCRATCH_DIR"
cd "$_CONDOR_SCRATCH_DIR"
{node_setup}
exec setpriv --inh-caps=-all --ambient-caps=-all "$@"
"""


class CondorPool(Cluster):
    """One machine with 16 CPUs. `settings` are further lines of configuration, which win."""

    def __init__(self, *settings):
        super().__init__()
        self._settings = settings

    def set_up_nodes(self, lines):
        """Shell lines that shape each transfer job's own mount and user namespaces."""
        draft = self.dir / "job-wrapper.new"
        draft.write_text(_JOB_WRAPPER.format(node_setup=lines))
        draft.chmod(0o755)
        draft.replace(self.dir / "job-wrapper")

    def _start(self):
        for name in ("spool", "execute", "run", "keys", "tokens"):
            (self.dir / name).mkdir(0o700 if name in ("keys", "tokens") else 0o755)
        self.set_up_nodes("")
        user = getpass.getuser()
        config = _CONFIG.format(dir=self.dir, port=self._reserve_port(), user=user)
        (self.dir / "condor_config").write_text("\n".join([config, *self._settings, ""]))
        self.env["CONDOR_CONFIG"] = str(self.dir / "condor_config")

        # The bindings from PyPI cannot use FS authentication with an older pool.
        self._write_secret("keys/POOL", secrets.token_urlsafe(48))
        domain = self.run("condor_config_val", "UID_DOMAIN").stdout.strip()
        token = self.run("condor_token_create", "-identity", f"{user}@{domain}").stdout
        self._write_secret("tokens/user", token)

        self._add_daemon("master", "condor_master", "-f")
        self.wait_until(
            lambda: (
                self._poll("condor_status", "-af", "Name")
                and self._poll("condor_status", "-schedd", "-af", "Name")
            ),
            "the pool had a slot and a queue",
        )

    def _write_secret(self, name, text):
        (self.dir / name).touch(0o600)
        (self.dir / name).write_text(text)
