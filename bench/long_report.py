"""Regenerate the tables and plots of docs/long-sequences.md by running its examples: python -m bench.long_report"""

import contextlib
import re
import shlex
import shutil
import subprocess
import sys
import tempfile

import cpuinfo

from bench.report import ROOT, replace_table

PAGE = ROOT / "docs" / "long-sequences.md"
IMAGES = ("gradient-reach.png", "time-and-memory.png")
COMMAND = "fastrnn profile --cell lstm -T 100 1e3 1e4 3e4 1e5 3e5 --last-only --torch --plot time-and-memory.png"


def run_examples(page: str) -> dict[str, str]:
    """The text for each marker in the page. The plots are written to the working directory."""
    namespace: dict[str, object] = {}
    for code in re.findall(r"```python\n(.*?)```", page, re.DOTALL):
        exec(code, namespace)
    output = subprocess.check_output([sys.executable, "-m", *shlex.split(COMMAND)], text=True)
    machine = f"Measured on: {cpuinfo.get_cpu_info().get('brand_raw', 'an unnamed CPU')}."
    image_link = "![Time and memory against T, for fastrnn and PyTorch](images/time-and-memory.png)"
    return {
        "profile": f"```text\n{namespace['p']}\n```\n\n{machine}",
        "reach": f"```text\n{namespace['reach']}\n```",
        "sweep": f"```console\n$ {COMMAND}\n{output}```\n\n{image_link}\n\n{machine}",
    }


def main() -> None:
    page, images = PAGE.read_text(encoding="utf-8"), PAGE.parent / "images"
    images.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory() as directory, contextlib.chdir(directory):
        for marker, text in run_examples(page).items():
            page = replace_table(page, marker, text)
        for image in IMAGES:
            shutil.copyfile(image, images / image)
    PAGE.write_text(page, encoding="utf-8")
    print(f"Updated {PAGE} and its plots.")


if __name__ == "__main__":
    main()
