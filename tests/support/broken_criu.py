"""A `criu` that fails when a test wants it to."""

import shutil

from ckptorch_criu.install import installed_criu


def wrap_criu(user, lines):
    """Put a `criu` on PATH that runs these shell lines first, while the returned file exists."""
    real = installed_criu() or shutil.which("criu")
    (user.root / "bin").mkdir(exist_ok=True)
    wrapper = user.root / "bin/criu"
    wrapper.write_text(
        f"#!/bin/sh\ncd {user.root}\nif [ -e armed ]; then {lines}\nfi\n"
        f'cd "$OLDPWD"\nexec {real} "$@"\n'
    )
    wrapper.chmod(0o755)
    user.env["PATH"] = f"{wrapper.parent}:{user.env['PATH']}"
    user.env["XDG_CACHE_HOME"] = str(user.root / "cache")
    return user.root / "armed"
