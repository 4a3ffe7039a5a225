"""The `fastrnn` command. Each subcommand is a module here with `add_arguments(parser)` and `run(arguments)`."""

import argparse
import importlib
import sys
from collections.abc import Sequence
from importlib import metadata

COMMANDS = {
    "demo": "train on a noisy sine and predict beyond it",
    "forecast": "forecast a series from a file",
    "profile": "measure time and memory against sequence length",
    "info": "print the CPU target, threads, cache directory and versions",
}


def get_package_version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "not installed"


def main(argv: Sequence[str] | None = None) -> int:
    """Run a subcommand. An error in the input or environment is reported in one line, with exit status 1."""
    argv = sys.argv[1:] if argv is None else argv
    parser = argparse.ArgumentParser(prog="fastrnn", description="Fast training of recurrent networks on a CPU.")
    parser.add_argument("--version", action="version", version=f"fastrnn {get_package_version('fastrnn')}")
    subparsers = parser.add_subparsers(dest="command", required=True)
    for name, summary in COMMANDS.items():
        subparser = subparsers.add_parser(name, help=summary, description=f"{summary[0].upper()}{summary[1:]}.")
        if name in argv[:1]:  # the others may be slow to import
            command = importlib.import_module(f"fastrnn.cli.{name}")
            command.add_arguments(subparser)
    arguments = parser.parse_args(argv)
    try:
        command.run(arguments)
    except (ValueError, OSError, MemoryError, FloatingPointError, ModuleNotFoundError) as error:
        print(f"fastrnn {arguments.command}: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0
