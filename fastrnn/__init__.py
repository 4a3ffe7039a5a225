"""Fast training of recurrent networks on a CPU."""

import importlib
from typing import Any

# Loaded on first use, so that importing one part does not import pandas, matplotlib or Numba for the others.
_HOMES = {
    "Forecaster": "fastrnn.forecast.forecaster",
    "UnsupportedStepError": "fastrnn.numpy.primitives",
    "explain": "fastrnn.engine.reports",
    "get_memory_budget": "fastrnn.engine.memory",
    "get_num_threads": "fastrnn.engine.threads",
    "gradient_reach": "fastrnn.profiling",
    "profile": "fastrnn.profiling",
    "scan": "fastrnn.numpy.scan",
    "scan_vjp": "fastrnn.numpy.scan",
    "set_memory_budget": "fastrnn.engine.memory",
    "set_num_threads": "fastrnn.engine.threads",
}
_MODULES = (
    "layers",
    "optimizers",
    "torch",
)
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name in _MODULES:
        return importlib.import_module(f"fastrnn.{name}")
    if name in _HOMES:
        return getattr(importlib.import_module(_HOMES[name]), name)
    raise AttributeError(f"module 'fastrnn' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *_HOMES, *_MODULES})
