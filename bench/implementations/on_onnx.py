"""ONNX Runtime as an implementation: one recurrent node whose weights are constants, so that it may pack them once."""

from collections.abc import Callable
from typing import Any

import numpy as np
import onnxruntime
from onnx import TensorProto, helper, numpy_helper

from bench.runner import Implementation, list_thread_counts
from bench.workloads import PEER_TOLERANCE, Problem, reorder_gates
from reference.cells import Array

# The operator, the reference's gates in its order, its states and its attributes.
OPERATORS: dict[str, tuple[str, tuple[int, ...], list[str], dict[str, Any]]] = {
    "lstm": ("LSTM", (2, 3, 0, 1), ["h", "c"], {}),
    "gru_reset_after": ("GRU", (0, 1, 2), ["h"], {"linear_before_reset": 1}),
    "rnn_tanh": ("RNN", (0,), ["h"], {}),
}


def _make_session(problem: Problem, threads: int, one_step: bool) -> Any:
    """From x to y, or for one step from x and the state to the next state."""
    operator, gate_order, states, attributes = OPERATORS[problem.cell]
    Wx, Wh, bx, bh = (
        np.zeros_like(problem.weights.bx) if w is None else reorder_gates(w, gate_order) for w in problem.weights[:4]
    )
    constants = {"W": Wx.T, "R": Wh.T, "B": np.concatenate([bx, bh])}
    state_inputs, output_names = (states, ["", *(f"next_{name}" for name in states)]) if one_step else ([], ["y"])
    node = helper.make_node(
        operator, ["x", *constants, "", *state_inputs], output_names, hidden_size=len(Wh), **attributes
    )
    inputs, outputs = (
        [helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in names if name]
        for names in (["x", *state_inputs], output_names)
    )
    initializers = [numpy_helper.from_array(array[None], name) for name, array in constants.items()]
    graph = helper.make_graph([node], operator, inputs, outputs, initializers)
    model = helper.make_model_gen_version(graph, opset_imports=[helper.make_opsetid("", 17)])
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    return onnxruntime.InferenceSession(model.SerializeToString(), options, providers=["CPUExecutionProvider"])


def make_inference(problem: Problem) -> list[Implementation]:
    feed = {"x": problem.x.swapaxes(0, 1).copy()}

    def make_call(threads: int) -> Callable[[], Array]:
        session = _make_session(problem, threads, one_step=False)
        return lambda: session.run(["y"], feed)[0]

    return _make_implementations(problem, make_call)


def make_streaming(problem: Problem) -> list[Implementation]:
    xs = list(problem.x.swapaxes(0, 1)[:, None].copy())
    names = OPERATORS[problem.cell][2]
    outputs = [f"next_{name}" for name in names]
    zeros = np.zeros((1, len(problem.x), len(problem.weights.Wh)), np.float32)

    def make_call(threads: int) -> Callable[[], list[Array]]:
        session = _make_session(problem, threads, one_step=True)

        def call() -> list[Array]:
            feed, ys = dict.fromkeys(names, zeros), []
            for x in xs:
                feed["x"] = x
                state = session.run(outputs, feed)
                feed["h"], feed[names[-1]] = state[0], state[-1]  # The last is c, or h again.
                ys.append(state[0])
            return ys

        return call

    return _make_implementations(problem, make_call)


def _make_implementations(problem: Problem, make_call: Callable[[int], Callable[[], Any]]) -> list[Implementation]:
    # Outputs are (T, directions, N, H).
    check = problem.make_check(lambda y: {"y": np.asarray(y)[:, 0].swapaxes(0, 1)}, PEER_TOLERANCE)
    return [
        Implementation("ONNX Runtime", make_call(threads), check, threads=threads) for threads in list_thread_counts()
    ]
