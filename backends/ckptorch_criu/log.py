"""Picks from CRIU's log what tells a user why it failed."""

import re

# Without root, CRIU reports these at every start, and goes on.
_HARMLESS = ("net: Unexpected error: -1(", "rlimit: Can't setup RLIMIT_NOFILE for self")
_AT_EACH_END = 4


def errors_in(log: str) -> str:
    """The cause mostly comes first, and each process adds its own errors in reaction."""
    found = dict.fromkeys(re.findall(r"Error \(\S+\): (.*)", log))
    errors = [error for error in found if not error.startswith(_HARMLESS)]
    del errors[_AT_EACH_END:-_AT_EACH_END]
    return " | ".join(errors)
