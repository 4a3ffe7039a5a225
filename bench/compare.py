"""Compare the speed of the working tree with a commit: `python -m bench.compare COMMIT`.

For each front end, one long-lived process imports fastrnn from the working tree and another from an export of the
commit. Both check their results against the reference, then run each workload in rounds, in alternating order.
The ratio is the working tree's time over the commit's, so below 1 is faster.
"""

import argparse
import io
import os
import pickle
import re
import statistics
import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from bench.runner import wait_until_idle
from bench.workloads import WORKLOADS, Problem

ROOT = Path(__file__).resolve().parent.parent
FRONT_ENDS = ("numpy", "torch")


class Worker:
    """A `bench.compare_worker` process. Requests and replies are pickles on its stdin and stdout."""

    def __init__(self, name: str, process: subprocess.Popen) -> None:
        self.name, self.process = name, process

    def send(self, request: Problem | None) -> None:
        with suppress(BrokenPipeError):  # `receive` reports it
            pickle.dump(request, self.process.stdin)
            self.process.stdin.flush()

    def receive(self) -> Any:
        try:
            return pickle.load(self.process.stdout)
        except EOFError:
            raise SystemExit(f"the worker for {self.name} exited with status {self.process.wait()}") from None


@contextmanager
def start_worker(name: str, package_root: Path, front_end: str, threads: int | None) -> Iterator[Worker]:
    """The worker imports fastrnn from `package_root`, and the workloads and the reference from the working tree."""
    command = [sys.executable, "-P", "-m", "bench.compare_worker", package_root, front_end, str(threads or 0)]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, (package_root, ROOT)))}
    process = subprocess.Popen(command, env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    try:
        yield Worker(f"{name} ({front_end})", process)
    finally:
        process.kill()
        process.communicate()


def export_package(commit: str, output_directory: Path) -> None:
    command = ["git", "archive", "--format=zip", "--end-of-options", commit, "fastrnn"]
    git = subprocess.run(command, cwd=ROOT, capture_output=True)
    if git.returncode:
        raise SystemExit(f"cannot export fastrnn/ from {commit}: {git.stderr.decode(errors='replace').strip()}")
    zipfile.ZipFile(io.BytesIO(git.stdout)).extractall(output_directory)


def measure_rounds(workers: Sequence[Worker], problem: Problem, round_count: int) -> list[list[float]]:
    """Each worker's seconds per pass in each round. A worker replies only after its threads have stopped spinning."""
    for worker in workers:  # both compile and check at the same time
        worker.send(problem)
    for worker in workers:
        worker.receive()
    samples: dict[Worker, list[float]] = {worker: [] for worker in workers}
    for round_index in range(round_count):
        for worker in reversed(workers) if round_index % 2 else workers:
            worker.send(None)
            samples[worker].append(worker.receive())
    return list(samples.values())


def parse_count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"got {text}; expected an integer, 1 or more")
    return int(text)


def parse_workloads(pattern: str) -> list[str]:
    with suppress(re.error):
        if matches := [workload for workload in WORKLOADS if re.search(pattern, workload)]:
            return matches
    raise argparse.ArgumentTypeError(f"got {pattern}; expected a regular expression for some of {', '.join(WORKLOADS)}")


def parse_arguments(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m bench.compare", description=__doc__)
    parser.add_argument("commit", help="any Git revision")
    parser.add_argument("-k", "--cases", type=parse_workloads, default=WORKLOADS, help="a regex, such as 'tiny|-gru'")
    parser.add_argument("--front-end", choices=FRONT_ENDS, help="only the NumPy layers, or only fastrnn.torch")
    parser.add_argument("--turns", type=parse_count, default=15, help="rounds per case (default: %(default)s)")
    parser.add_argument("--threads", type=parse_count, help="thread count (default: that of each version)")
    arguments = parser.parse_args(argv)
    if arguments.front_end != "numpy" and not find_spec("torch"):
        parser.error("the torch front end needs PyTorch; install it, or pass --front-end numpy")
    return arguments


def main(argv: Sequence[str] | None = None) -> None:
    arguments = parse_arguments(argv)
    ratios: dict[str, list[float]] = {name: [] for name in FRONT_ENDS if arguments.front_end in (None, name)}
    with ExitStack() as stack:
        export_directory = Path(stack.enter_context(tempfile.TemporaryDirectory())).resolve()
        export_package(arguments.commit, export_directory)
        roots = [(arguments.commit, export_directory), ("the working tree", ROOT)]
        workers = {
            front_end: [stack.enter_context(start_worker(*root, front_end, arguments.threads)) for root in roots]
            for front_end in ratios
        }
        for pair in workers.values():
            for worker in pair:
                worker.receive()  # its imports are complete

        print(f"{'case':<18}{'front end':<10}{'commit, ms':>12}{'tree, ms':>12}{'tree / commit':>15}")
        for workload in arguments.cases:
            problem = Problem.from_workload(workload)
            _ = problem.expected  # computed once, and pickled with the problem
            wait_until_idle()
            for front_end, pair in workers.items():
                commit_seconds, tree_seconds = samples = measure_rounds(pair, problem, arguments.turns)
                ratio = statistics.median(new / old for old, new in zip(commit_seconds, tree_seconds, strict=True))
                ratios[front_end].append(ratio)
                medians = "".join(f"{1e3 * statistics.median(seconds):12.4f}" for seconds in samples)
                print(f"{workload:<18}{front_end:<10}{medians}{ratio:15.3f}", flush=True)
    print()
    for front_end, values in ratios.items():
        print(f"{'geometric mean':<18}{front_end:<34}{statistics.geometric_mean(values):15.3f}")


if __name__ == "__main__":
    main()
