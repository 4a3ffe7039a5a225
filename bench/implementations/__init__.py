"""One module per library. Each turns a `Problem` into a list of implementations."""

from importlib import import_module
from importlib.util import find_spec

from bench.runner import Implementation
from bench.workloads import Problem

REQUIRES = {"on_torch": ["torch"], "on_jax": ["jax"], "on_onnx": ["onnx", "onnxruntime"], "on_numpy": []}


def make_installed_peers(factory_name: str, problem: Problem, *modules: str) -> list[Implementation]:
    """The implementations for `factory_name`, such as "make_training", of the modules whose library is installed."""
    present = [module for module in modules if all(map(find_spec, REQUIRES[module]))]
    return [
        peer for module in present for peer in getattr(import_module(f"{__name__}.{module}"), factory_name)(problem)
    ]
