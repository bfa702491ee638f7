"""A host that has HTCondor, but not its Python bindings."""

import os
import pty

INSTALL = "pip install 'ckptorch[htcondor]'"


def test_the_terminal_shows_how_to_install_the_bindings(user):
    (user.root / "sitecustomize.py").write_text("import sys; sys.modules['htcondor2'] = None")
    user.env |= {"PYTHONPATH": str(user.root), "CONDOR_CONFIG": "ONLY_ENV", "TERM": "xterm"}
    user.env.pop("NO_COLOR", None)
    job = user.write_job("true", scheduler="htcondor")
    screen, terminal = pty.openpty()
    with open(screen, "rb", buffering=0) as shown, open(terminal, "wb") as stream:
        assert user.start("submit", job, stdout=stream, stderr=stream).wait() == 2
        os.write(terminal, b"\0")  # Marks the end of the output.
        output = b"".join(iter(lambda: shown.read(1), b"\0"))
    assert INSTALL in output.decode()
