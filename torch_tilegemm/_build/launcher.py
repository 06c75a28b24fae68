"""Stands in for nvcc or hipcc, as a script in the work folder.

cpp_extension gives every source the same flags and keeps no output. This narrows a tile's source to
its own architectures, and keeps what ptxas said, which an incremental build would otherwise lose.
"""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path


def main(arguments: list[str]) -> int:
    work = Path(__file__).parent
    job = json.loads((work / "job.json").read_text())
    source = Path(arguments[arguments.index("-o") - 1]).name
    dropped = job["dropped_flags"].get(source, [])
    command = [job["device_compiler"], *(word for word in arguments if word not in dropped)]
    if job["vendor"] == "cuda" and shutil.which("ccache"):
        command.insert(0, "ccache")

    result = subprocess.run(command, stderr=subprocess.PIPE, check=False)
    (work / "logs").mkdir(exist_ok=True)
    (work / "logs" / f"{source}.log").write_bytes(result.stderr)
    sys.stderr.buffer.write(
        re.sub(rb"(?m)^(ptxas info|.*bytes stack frame).*\n", b"", result.stderr)
    )
    return result.returncode


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
