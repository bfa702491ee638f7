"""Changes files in every way that a rollback has to undo, once for each step."""

import mmap
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from gate import wait_for_step

steps = int(sys.argv[1])
os.chdir("out")
Path("mapped").write_bytes(bytes(4096))
Path("in-place").write_bytes(bytes(64))
Path("renamed-0").write_text("travels\n")
Path("folder-0").mkdir()
temporary = Path(tempfile.gettempdir(), "notes")
with open("held", "w") as held, open("mapped", "r+b") as file:
    mapped = mmap.mmap(file.fileno(), 0)
    for step in range(steps):
        wait_for_step(step)
        print(step, file=held, flush=True)
        for path in ("appended", "existing", temporary, f"folder-{step}/log"):
            with open(path, "a") as log:
                print(step, file=log)
        with open("in-place", "r+b") as counter:
            first = counter.read(1)[0]
            counter.seek(0)
            counter.write(bytes([first + 1]))
        mapped[0] += 1
        Path("draft").write_text(f"{step}\n")
        os.replace("draft", "replaced")
        os.rename(f"renamed-{step}", f"renamed-{step + 1}")
        os.rename(f"folder-{step}", f"folder-{step + 1}")
        os.unlink(f"input-{step}")
        with open(f"created-{step}", "x") as created:
            created.write("new\n")
        os.symlink(f"created-{step}", f"link-{step}")
        subprocess.run(f"echo {step} >> by-child", shell=True, check=True)
        print("step", step, flush=True)
    wait_for_step(steps)
shutil.copy(temporary, "from-tmpdir")
