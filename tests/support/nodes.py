"""Carries a program over restores that each find nothing left behind, as on another node."""

import subprocess
from itertools import count

RESTORES = 5

# A line of Python that maps a deleted file. DMTCP can save that, but CRIU cannot without root.
UNSAVABLE = (
    "import mmap, tempfile; file = tempfile.TemporaryFile(); file.truncate(9); "
    "mapped = mmap.mmap(file.fileno(), 9)"
)


def use_empty_nodes(user, without=(), *, own_network=True, commands=()):
    """Each allocation gets its own IPC namespace, /dev/shm and $TMPDIR.

    `without` names kinds of namespace that the site has switched off, such as `net` or `user`.
    With `own_network`, programs that listen on every address are out of everybody's reach.
    `commands` set up more of each node, such as its mounts and its addresses.
    """
    (user.root / "tmp").mkdir(exist_ok=True)
    user.env["TMPDIR"] = str(user.root / "tmp")
    steps = [
        "mount -t tmpfs none /dev/shm",
        'mount -t tmpfs none "$TMPDIR"',
        *commands,
        *["ip link set lo up"] * own_network,
        *(f"echo 0 > /proc/sys/user/max_{kind}_namespaces" for kind in without),
        'exec setpriv --inh-caps=-all --ambient-caps=-all "$@"',
    ]
    kinds = "-Ucimn" if own_network else "-Ucim"
    user.prefix = ["unshare", kinds, "--keep-caps", "sh", "-c", " && ".join(steps), "sh"]


def run_plainly(user, command):
    use_empty_nodes(user)
    user.allow(RESTORES + 1)
    argv = [*user.prefix, *command]
    done = subprocess.run(argv, cwd=user.dir, env=user.env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def across_nodes(
    user,
    command,
    engine="criu",
    without=("net",),
    between=lambda: None,
    own_network=True,
    commands=(),
    **keys,
):
    """The output of a program that prints `step N` for N from 0 to 5, as gate.py lets it.

    After each step it is restored, and after the second it is also saved while it runs on.
    """
    use_empty_nodes(user, without, own_network=own_network, commands=commands)
    user.allow(0)
    user.submit(command, engine=engine, limits={"retries": 0}, **keys)
    for step in range(RESTORES):
        user.allow(step + 1)
        _wait(user, lambda step=step: f"step {step}" in user.stdout(), step)
        if step == 1:
            user("checkpoint", "job")
        user("pause", "job")
        between()
        user("resume", "job")
        _wait(user, lambda step=step: len(user.events("restored")) > step, step + 1)
    user.allow(RESTORES + 1)
    status = user.wait()
    assert (status["state"], status["restores"]) == ("completed", RESTORES), user.log()
    assert not user.events("setback"), user.log()
    return user.stdout()


def across_addresses(user, command, prefixes, engine="criu"):
    """As `across_nodes`, but the nth node's addresses are each of these prefixes followed by n."""
    numbers = count(1)

    def move():
        user.env["NODE"] = str(next(numbers))

    move()
    addresses = [f"ip address add {prefix}$NODE dev lo" for prefix in prefixes]
    return across_nodes(user, command, engine, between=move, commands=addresses)


def _wait(user, condition, pauses):
    def has_failed():
        return user.events("setback") or len(user.events("ended")) > pauses

    user.until(lambda: condition() or has_failed(), "the job to go on")
    assert not has_failed(), user.log()


def assert_identical_across_nodes(user, command, *arguments, **options):
    expected = run_plainly(user, command)
    assert f"step {RESTORES}" in expected
    assert across_nodes(user, command, *arguments, **options) == expected


def prepare_node(user, script):
    """From now on, each command first runs this script, with privileges."""
    drop = "exec setpriv --inh-caps=-all --ambient-caps=-all"
    user.prefix = ["unshare", "-Ucm", "--keep-caps", "sh", "-ec", f'{script}; {drop} "$@"', "sh"]
