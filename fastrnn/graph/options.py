"""Options of a scan that are rewrites of its step, so that the time loop knows nothing of them."""

from fastrnn.graph import ir
from fastrnn.graph.ir import BATCH, Node, StepGraph
from fastrnn.graph.operations import where
from fastrnn.graph.simplify import recognize_idioms

ACTIVATIONS = ("sigmoid", "tanh", "relu")


def _replace_results(graph: StepGraph, results: list[Node]) -> StepGraph:
    return graph._replace(next_carry=tuple(results[: len(graph.carry)]), outputs=tuple(results[len(graph.carry) :]))


def add_mask(graph: StepGraph) -> StepGraph:
    """Add a last input of width 1. Where it is 0, the step runs on inputs of 0, keeps its carry and outputs zeros."""
    mask = ir.make_leaf("input", len(graph.inputs), (BATCH, 1))

    def clear_input(node: Node, _: object) -> Node | None:
        return where(mask, node, 0) if node in graph.inputs else None

    defaults = *graph.carry, *[ir.make_constant(0)] * len(graph.outputs)
    results = zip(ir.rewrite(graph.next_carry + graph.outputs, clear_input), defaults, strict=True)
    return _replace_results(graph._replace(inputs=(*graph.inputs, mask)), [where(mask, *pair) for pair in results])


def keep_last_outputs(graph: StepGraph) -> StepGraph:
    """Move the outputs to the end of the carry, where each row's last ones remain."""
    leaves = (ir.make_leaf("carry", len(graph.carry) + k, node.shape) for k, node in enumerate(graph.outputs))
    return graph._replace(carry=(*graph.carry, *leaves), next_carry=graph.next_carry + graph.outputs, outputs=())


def list_activations(graph: StepGraph) -> list[Node]:
    """The batched sigmoid, tanh and ReLU values that the carry depends on, arguments first."""
    nodes = ir.sort_topologically(recognize_idioms(graph.next_carry))
    return [node for node in nodes if node.op in ACTIVATIONS and node.is_batched]
