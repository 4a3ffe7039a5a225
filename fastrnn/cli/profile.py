"""`fastrnn profile`: time and memory of a forward and backward pass, against sequence length."""

import argparse
import json
import math
import sys
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

import numpy as np

from fastrnn.engine import memory, threads
from fastrnn.engine.topology import get_topology
from fastrnn.files import replace_file
from fastrnn.profiling import plots
from fastrnn.profiling.sweep import CELLS, Case, Measurement, describe, measure


def parse_count(text: str) -> int:
    """A positive integer, also written as 1e6 or 1_000_000."""
    number = float(text)
    if not (number.is_integer() and 1 <= number <= 2**53):
        raise argparse.ArgumentTypeError(f"got {text}; expected a whole number from 1 to 9e15")
    return int(number)


def parse_nonnegative_float(text: str) -> float:
    if not 0 <= (number := float(text)) < math.inf:
        raise argparse.ArgumentTypeError(f"got {text}; expected a number, 0 or more")
    return number


def add_arguments(parser: argparse.ArgumentParser) -> None:
    def add_option(*names: str, help: str, **settings: object) -> None:
        parser.add_argument(*names, help=f"{help} (default: %(default)s)", **settings)  # type: ignore[arg-type]

    add_option("--cell", choices=CELLS, default="lstm", help="the cell")
    add_option("-N", "--batch", type=parse_count, default=4, metavar="N", help="rows in the batch")
    add_option("-D", "--inputs", type=parse_count, default=8, metavar="D", help="inputs per step")
    add_option("-H", "--hidden", type=parse_count, default=64, metavar="H", help="hidden units")
    add_option("--layers", type=parse_count, default=1, help="layers in the stack")
    add_option(
        "-T", "--steps", type=parse_count, nargs="+", default=[100, 100_000], metavar="T", help="a range, or lengths"
    )
    parser.add_argument("--points", type=parse_count, help="lengths within a range (default: one per factor of ten)")
    parser.add_argument("--last-only", action="store_true", help="output and gradient at the last step only")
    add_option("--dtype", choices=("float32", "float64"), default="float32", help="the float type")
    add_option("--threads", type=parse_count, default=threads.get_num_threads(), help="threads for each library")
    add_option(
        "--budget",
        type=parse_nonnegative_float,
        default=memory.DEFAULT_BUDGET // 10**6,
        metavar="MB",
        help="the memory budget",
    )
    add_option("--seconds", type=parse_nonnegative_float, default=0.5, help="how long to repeat each pass")
    parser.add_argument("--torch", action="store_true", help="measure PyTorch too, where it fits in memory")
    parser.add_argument("--plot", type=Path, metavar="FILE", help="plot time and memory against T: .png, .svg or .pdf")
    parser.add_argument("--json", type=Path, metavar="FILE", help="write the measurements as JSON")


def expand_lengths(steps: list[int], points: int | None) -> list[int]:
    """Two `steps` are the bounds of a range, which is expanded to `points` geometrically spaced lengths."""
    if len(steps) == 2:
        first, last = sorted(steps)
        points = min(points or math.ceil(math.log10(last / first)) + 1, last - first + 1)
        steps = [first, last, *map(round, np.geomspace(first, last, points).tolist())]
    elif points:
        raise ValueError(f"--points came with {len(steps)} lengths; expected a range: -T FIRST LAST")
    return sorted(set(steps))


def _validate_arguments(arguments: argparse.Namespace) -> None:
    """Reject invalid options before the measurements, which can take minutes."""
    if arguments.torch and not find_spec("torch"):
        raise ModuleNotFoundError("--torch needs PyTorch: pip install 'fastrnn[torch]'")
    paths = [path for path in (arguments.plot, arguments.json) if path]
    for path in paths:
        if path.is_dir() or not path.parent.is_dir():
            raise ValueError(f"cannot write {path}; expected a file's name in a directory that exists")
    if len({path.resolve() for path in paths}) < len(paths):
        raise ValueError(f"--plot and --json are both {arguments.plot}; expected two files")
    if arguments.plot:
        plots.get_image_format(arguments.plot)


def _run_sweep(case: Case, steps: list[int], seconds: float, measurements: list[Measurement]) -> None:
    """Append to `measurements`. A length that exceeds the available memory ends this library's sweep."""
    for T in steps:
        if sys.stderr.isatty():
            print(f"measuring {case.library} at T = {T:,}", file=sys.stderr)
        try:
            measurements.append(measure(replace(case, T=T), seconds))
        except (MemoryError, ChildProcessError) as error:
            if not measurements:
                raise
            print(f"fastrnn profile: left out {case.library} from T = {T:,}: {error}", file=sys.stderr)
            return


def run(arguments: argparse.Namespace) -> None:
    _validate_arguments(arguments)
    steps = expand_lengths(arguments.steps, arguments.points)
    case = Case(
        arguments.cell,
        arguments.batch,
        steps[0],
        arguments.inputs,
        arguments.hidden,
        arguments.layers,
        arguments.last_only,
        arguments.dtype,
        min(arguments.threads, get_topology().cpu_count),
        int(arguments.budget * 10**6),
    )
    measurements: list[Measurement] = []
    for library in ["fastrnn", "PyTorch"] if arguments.torch else ["fastrnn"]:
        _run_sweep(replace(case, library=library), steps, arguments.seconds, measurements)
    print(describe(measurements))
    if arguments.json:
        with replace_file(arguments.json) as file:
            file.write(json.dumps([measurement.as_json() for measurement in measurements], indent=2).encode())
    if arguments.plot:
        plots.save_figure(plots.draw_sweep(measurements), arguments.plot)
