"""Running the kernel calls of one executor, or of two directions side by side."""

from functools import partial
from typing import Any

from fastrnn.engine.layer import KernelCall, KernelCalls
from fastrnn.engine.observers import observers, run_observed
from fastrnn.kernels.scan.loop import scan_pair


def _run_ready_calls(calls: list[KernelCall]) -> None:
    if len(calls) == 2 and {(call.layer.dtype, call.layer.is_concurrent) for call in calls} == {
        (calls[0].layer.dtype, True)
    }:
        layer = calls[0].layer
        kernel = partial(scan_pair[layer.dtype], layer.pool)
        if observers or layer.options.has_probes:
            run_observed(kernel, *calls)
        else:
            kernel(calls[0].job, calls[1].job)
    else:
        for call in calls:
            call.layer.run_call(call.kind, call.job)


def run_calls(*sources: KernelCalls) -> list[Any]:
    """Run one call of each source at a time, and return the sources' results. Two must write to different arrays."""
    results: dict[int, Any] = {}
    while len(results) < len(sources):
        calls = []
        for index, source in enumerate(sources):
            try:
                calls.append(next(source))
            except StopIteration as stop:
                results.setdefault(index, stop.value)
        _run_ready_calls(calls)
    return [results[index] for index in range(len(sources))]
