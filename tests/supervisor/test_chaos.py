"""Short runs of benchmarks/chaos.py and benchmarks/soak.py."""

import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow
BENCHMARKS = Path(__file__).parents[2] / "benchmarks"


@pytest.mark.parametrize(
    ("script", "size", "verdict"),
    [
        ("chaos.py", "--faults=8", "0 with wrong output, 0 lost"),
        ("soak.py", "--cycles=12", "identical"),
    ],
)
def test_a_short_run(engine, script, size, verdict):
    argv = [sys.executable, BENCHMARKS / script, size, f"--engine={engine}"]
    done = subprocess.run(argv, capture_output=True, text=True)
    assert done.returncode == 0 and verdict in done.stdout, done.stdout + done.stderr
