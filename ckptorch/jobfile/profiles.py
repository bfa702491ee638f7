"""Finds named sets of defaults: the user's own, then the site's, then those that ship."""

import os
from pathlib import Path

from ckptorch.spec.tree import Place, did_you_mean

# In a checkout this is a link to the top-level configs/; a wheel holds the files themselves.
SHIPPED = Path(__file__).with_name("configs")


def find_profile(name: str, place: Place) -> Path:
    directories = _directories()
    profiles: dict[str, Path] = {}
    for directory in directories:
        try:
            files = sorted(directory.iterdir())
        except OSError:
            continue
        for file in files:
            if file.suffix in (".yaml", ".yml"):
                profiles.setdefault(file.stem, file)
    if name in profiles:
        return profiles[name]
    advice = did_you_mean(name, profiles) or (
        f"Use one of {', '.join(sorted(profiles))}, or add NAME.yaml to {directories[0]}"
    )
    raise place.error(f"profile: there is none named {name!r}. {advice}")


def _directories() -> list[Path]:
    user = os.environ.get("XDG_CONFIG_HOME", "")
    if not os.path.isabs(user):
        user = os.path.expanduser("~/.config")
    site = (os.environ.get("XDG_CONFIG_DIRS") or "/etc/xdg").split(":")
    roots = [user, *filter(os.path.isabs, site), "/etc"]
    return [*(Path(root, "ckptorch", "profiles") for root in roots), SHIPPED]
