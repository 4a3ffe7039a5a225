"""The interface between `gradient_reach` and a layer of any kind, and its implementation for the built-in cells."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from fastrnn.engine import ExecutionPlan, Options, Owner, Pass, Weights, checks, memory
from fastrnn.engine.layer import Layer
from fastrnn.graph.ir import Node
from fastrnn.profiling.layer_adapters import EngineArguments

GATE_NAMES = {
    "i": "input",
    "f": "forget",
    "o": "output",
    "z": "update",
    "r": "reset",
    "g": "candidate",
    "n": "candidate",
    "h": "hidden",
}


class ProbedPass(NamedTuple):
    """A planned pass with `Options.has_probes`. `activations` names its forward probes, in order.

    `run(dh)` runs it forward, and backward from the gradient (N, `output_width`) of each row's last output.
    """

    layers: Sequence[Layer]
    activations: dict[str, Node]
    output_width: int
    run: Callable[[np.ndarray], None]


def make_probe_options(layer: Any, options: Options) -> Options:
    """The new `Owner` distinguishes this pass's kernel calls from those of other threads."""
    return options._replace(last_only=True, keep_tape=True, has_probes=True, owner=Owner(type(layer).__name__))


def plan_built_in_pass(layer: Any, arguments: EngineArguments) -> ProbedPass:
    x = checks.as_real_array("xs", arguments.x)
    plan = ExecutionPlan(arguments.cell, arguments.weights, x, make_probe_options(layer, arguments.options))
    memory.check_available_memory(plan.forward_bytes, memory.FORWARD_ADVICE)

    def run(dh: np.ndarray) -> None:
        directions, dfinal, current_pass = len(arguments.weights[0]), np.zeros(plan.h_shape, plan.dtype), Pass()
        dfinal[-directions:] = np.split(dh, directions, axis=1)
        current_pass.forward(plan, x, arguments.h0, arguments.c0)
        no_gradients = [Weights(None, None)] * len(plan.layers)
        current_pass.backward(None, dfinal, None, no_gradients, need_dx=False, need_state=False)

    names = [GATE_NAMES[gate] for gate in arguments.cell.gates]
    activations = dict(zip(names, plan.layers[0].step.graph.outputs[1:], strict=True))
    return ProbedPass(plan.layers, activations, plan.y_shape[2], run)
