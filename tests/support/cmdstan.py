"""Compiled Stan models for tests."""

import subprocess
from pathlib import Path

import pytest

from support.needs import CHECKOUT, require


@pytest.fixture(scope="session")
def stan_model():
    """`stan_model(path)` is the program for a .stan file. It is shared, so don't change it."""
    require("cmdstan")

    def compiled(source):
        command = [CHECKOUT / "scripts" / "stan-model", Path(source).resolve()]
        return Path(subprocess.check_output(command, text=True).strip())

    return compiled
