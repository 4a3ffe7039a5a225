"""A `TimeScan` layer as a `ProbedPass`."""

import copy
import functools
import math
from collections import Counter
from typing import Any

import numpy as np

from fastrnn.engine import Options, checks, memory
from fastrnn.engine.batch import Batch
from fastrnn.engine.checkpointing import make_executor
from fastrnn.engine.layer import Layer
from fastrnn.graph.ir import Node, StepGraph
from fastrnn.graph.options import keep_last_outputs, list_activations
from fastrnn.graph.pipeline import CompiledStep
from fastrnn.layers import TimeScan
from fastrnn.numpy import trees
from fastrnn.numpy.tracing import NumpyTrace, StepCache
from fastrnn.profiling.probed_pass import ProbedPass, make_probe_options


@functools.lru_cache(maxsize=16)
def _compile_with_probes(graph: StepGraph) -> tuple[CompiledStep, dict[str, Node]]:
    """The step with its outputs moved to the carry and its activations as the outputs, and those by name."""
    extended, activations, counts = keep_last_outputs(graph), {}, Counter[str]()
    for node in list_activations(extended):
        counts[node.op] += 1
        activations[f"{node.op} {counts[node.op]}"] = node
    return CompiledStep(extended._replace(outputs=tuple(activations.values())), len(graph.carry)), activations


def _concatenate_gradients(dh: Any, structure: trees.Structure, shapes: list[tuple[int, ...]]) -> np.ndarray:
    """From the structure of the step's y, with None for zeros, to (N, width)."""
    leaves = zip(trees.flatten_like("dh", dh, structure), shapes, strict=True)
    arrays = [np.zeros(shape) if leaf is None else checks.validate_shape("dh", leaf, shape) for leaf, shape in leaves]
    return np.hstack([array.reshape(len(array), math.prod(array.shape[1:])) for array in arrays])


def plan_scan_pass(
    layer: TimeScan, x: Any, dh: Any, h0: Any, lengths: Any, resets: Any
) -> tuple[ProbedPass, np.ndarray | None]:
    """Return the pass, and any `dh` as its `run` takes it."""
    layer = copy.copy(layer)
    layer.stateful, layer.state = True, h0
    step, arguments = layer._prepare_call(x, lengths, resets, None)
    signature, dtype, N, T = arguments.layout.signature, arguments.dtype, len(arguments.xs[0]), arguments.T
    cache = StepCache(NumpyTrace, signature, arguments.structures)
    traced, y_structure, captured, _ = cache.trace_step(step, arguments.params)
    graph = traced.graph
    if not graph.carry or not graph.outputs:
        raise ValueError(
            f"the step has {len(graph.carry)} states and {len(graph.outputs)} outputs; expected at least one of each"
        )
    compiled, activations = _compile_with_probes(graph)
    options = Options(
        reverse=bool(arguments.options.reverse),
        lengths=arguments.lengths,
        threads=arguments.options.threads,
        bfloat16=bool(arguments.options.bfloat16),
    )
    options = make_probe_options(layer, options)
    engine_layer = Layer(compiled, dtype, Batch(np.empty((N, T, 0)), options), options)
    executor = make_executor([engine_layer], memory.get_memory_budget())
    memory.check_available_memory(executor.kept_bytes, memory.FORWARD_ADVICE)
    widths = [node.width for node in graph.outputs]

    def run(dh: np.ndarray) -> None:
        params = [np.asarray(param, dtype) for param in arguments.params]
        values = compiled.weights.evaluate(dict(zip(graph.params, params, strict=True)) | captured, dtype)
        weight_count = len(values) - len(compiled.loop.per_row)
        weights, per_row = tuple(values[:weight_count]), values[weight_count:]
        xs = tuple(sequence.reshape(N, T, -1) for sequence in arguments.xs)
        initial = *(state.reshape(N, -1) for state in arguments.carry), *[None] * len(widths), *per_row
        tape = executor.forward(weights, xs, initial, (), engine_layer.allocate_state())

        # An output that is a state gives its gradient to that state, as h does in a built-in cell.
        dfinal = [np.zeros((N, leaf.width), dtype) for leaf in compiled.loop.carry]
        for output, doutput in zip(graph.outputs, np.split(dh, np.cumsum(widths)[:-1], axis=1), strict=True):
            dfinal[compiled.graph.next_carry.index(output)] += doutput
        dxs, dinitial, gradients = ((None,) * len(arrays) for arrays in (xs, dfinal, weights))
        executor.backward(tape, weights, xs, (), tuple(dfinal), dxs, dinitial, gradients, False)

    probed_pass = ProbedPass([engine_layer], activations, sum(widths), run)
    return probed_pass, None if dh is None else _concatenate_gradients(dh, y_structure, traced.output_shapes)
