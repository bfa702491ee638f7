"""paced.py STRETCH SCRIPT ARGS: runs an example so that it cannot end before its test has.

Its steps come in stretches. It runs freely within one, and enters number N once `go-N` exists.
"""

import os
import re
import runpy
import sys
import time


def print_when_allowed(first, *rest, **options):
    if step := re.match(r"(?:step |\[)(\d+)", first):
        asked_to_save = sys._getframe(1).f_globals.get("asked")
        while not (asked_to_save or os.path.exists(f"go-{int(step[1]) // STRETCH}")):
            time.sleep(0.02)
    print(first, *rest, **options)


STRETCH, sys.argv = int(sys.argv[1]), sys.argv[2:]
runpy.run_path(sys.argv[0], {"print": print_when_allowed}, "__main__")
