"""Running a script in a new interpreter that can import this checkout."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

ROOT = Path(__file__).parent.parent


def start(script, *, stderr=subprocess.PIPE, **environment):
    environment = os.environ | {"PYTHONPATH": str(ROOT)} | {name: str(value) for name, value in environment.items()}
    command = [sys.executable, "-c", textwrap.dedent(script)]
    return subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, stderr=stderr, text=True)


def finish(process):
    """The output of a script that must succeed."""
    with process:
        try:
            output, errors = process.communicate(timeout=600)
        finally:
            process.kill()
    assert process.returncode == 0, f"{output}\n{errors}"
    return output


def run(script, **environment):
    return finish(start(script, **environment))
