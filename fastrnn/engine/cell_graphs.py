"""Tracing a built-in cell's step function to its graph."""

import functools
from typing import Any, NamedTuple

from fastrnn.engine.description import Cell, CellWeights, Weights
from fastrnn.graph import ir
from fastrnn.graph.ir import BATCH, Node, StepGraph
from fastrnn.graph.options import add_mask, list_activations
from fastrnn.graph.pipeline import CompiledStep


class CellSignature(NamedTuple):
    cell: Cell
    weight_shapes: tuple[Any, ...]  # as in `Weights`
    has_recurrent_mask: bool
    has_mask: bool
    has_probes: bool


class _RecordingWeights(CellWeights):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.preactivations: dict[str, Node] = {}

    def split(self, a: Node, gates: str) -> list[Node]:
        columns = super().split(a, gates)
        self.preactivations |= zip(gates, columns, strict=True)
        return columns


@functools.lru_cache(maxsize=256)
def compile_cell(signature: CellSignature) -> CompiledStep:
    """Its weights are a `Weights`. Its inputs are x, any recurrent mask and any mask.

    With `has_probes`, each gate's activation follows y as an output, in the order of `Cell.gates`.
    """
    cell, shapes = signature[:2]
    (D, columns), (P, _) = shapes[:2]
    params = Weights._make(None if shape is None else ir.make_leaf("param", k, shape) for k, shape in enumerate(shapes))
    widths = (P, columns // len(cell.gates))[: 1 + cell.has_c], (D, P)[: 1 + signature.has_recurrent_mask]
    carry, inputs = (
        tuple(ir.make_leaf(kind, k, (BATCH, width)) for k, width in enumerate(group))
        for kind, group in zip(("carry", "input"), widths, strict=True)
    )
    weights = _RecordingWeights(params, cell.gates, *inputs[1:])
    state = cell.step(weights, carry, inputs[0])
    graph = StepGraph(tuple(filter(None, params)), (), carry, inputs, state, state[:1])
    for gate in cell.gates if signature.has_probes else ():
        dependents = ir.find_dependents(state, [weights.preactivations[gate]])
        graph = graph._replace(outputs=(*graph.outputs, next(filter(dependents.__contains__, list_activations(graph)))))
    return CompiledStep(add_mask(graph) if signature.has_mask else graph, len(carry), takes_params=True)
