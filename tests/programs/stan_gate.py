"""Lets a test decide where a chain stops:  stan_gate.py MODEL ARGUMENT...

Runs the real model, and passes on its output unchanged until the chain has written as many rows
in this allocation as the file `gate` allows. There it writes half a line, says so, and waits.
"""

import os
import sys
from contextlib import ExitStack
from pathlib import Path

import gate

STREAM_STRIDE = 1_000_003


def main(argv):
    pipes = []
    for number in range(argv.index("output"), len(argv)):
        name, _, path = argv[number].partition("=")
        if name in ("file", "diagnostic_file"):
            pipes.append(Path(path))
            argv[number] = f"{name}={Path(path).with_suffix('.whole')}"
    if status := os.spawnv(os.P_WAIT, argv[0], argv):
        sys.exit(status)

    stream = next(int(word[3:]) for word in argv if word.startswith("id="))
    counter = pipes[0].parents[1] / f"rows-{stream % STREAM_STRIDE}"
    passed, allowed = int(counter.read_text()) if counter.exists() else 0, 0
    with ExitStack() as stack:
        targets = [stack.enter_context(open(pipe, "wb")) for pipe in pipes]
        for pieces in zip(*(split_before_rows(pipe) for pipe in pipes), strict=True):
            is_row, torn = not pieces[0].startswith(b"#"), 0
            if is_row and passed >= allowed and passed >= (allowed := int(gate.GATE.read_text())):
                torn = 9
                for target, piece in zip(targets, pieces, strict=True):
                    target.write(piece[:torn])
                    target.flush()
                print("The gate is shut.", flush=True)
                gate.wait_for_step(passed)
            for target, piece in zip(targets, pieces, strict=True):
                target.write(piece[torn:])
            passed += is_row
    counter.write_text(str(passed))


def split_before_rows(pipe):
    pieces = [b""]
    for line in pipe.with_suffix(".whole").read_bytes().splitlines(keepends=True):
        if line.startswith((b"#", b"lp__")):
            pieces[-1] += line
        else:
            pieces.append(line)
    return pieces


main(sys.argv[1:])
