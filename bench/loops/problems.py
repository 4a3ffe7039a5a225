"""The sizes at which each loop is timed, its random arguments and its expected results."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np

import fastrnn
from bench.loops.steps import load_step
from bench.workloads import SHAPES, compute_input_scale
from fastrnn.numpy.trees import flatten, unflatten
from tests.compare import assert_close
from tests.scan.cells import list_shapes

_DEFAULT_SIZES = {name: SHAPES[name] for name in ("sine", "stream", "amp", "activity", "agent")}
LOOP_SIZES = {  # N, T, D, H
    "min_gru": _DEFAULT_SIZES,
    "hgrn": _DEFAULT_SIZES,
    "sru": _DEFAULT_SIZES,
    "indrnn": _DEFAULT_SIZES,
    "advantage": {"N8": (8, 128, 1, 1)},
    "ctrnn": {"N16": (16, 100, 3, 64)},
    "lem": {"N8": (8, 1000, 6, 32), "N128": (128, 128, 1, 128)},
    "cfc": _DEFAULT_SIZES,
    "ea_lstm": {"N256": (256, 365, 5, 20)},
    "peephole_lstm": _DEFAULT_SIZES,
    "zoneout_lstm": _DEFAULT_SIZES,
    "decoder": {"N97": (97, 1000, 1, 51)},
    "layer_norm_lstm": _DEFAULT_SIZES,
    "layer_norm_gru": _DEFAULT_SIZES,
}
LOOP_WORKLOADS = [f"{name}-{size_name}" for name, sizes in LOOP_SIZES.items() for size_name in sizes]
CFC_BACKBONE_SIZE = 128
ZONEOUT_RATE = 0.15


def map_leaves(function: Callable[[Any], Any], tree: Any) -> Any:
    leaves, structure = flatten(tree)
    return unflatten(structure, map(function, leaves))


def _list_shapes(name: str, N: int, D: int, H: int) -> tuple[list[tuple[int, ...]], list[tuple[int, ...]]]:
    """The shapes of the parameters and of the states."""
    state, B = (N, H), CFC_BACKBONE_SIZE
    lstm_shapes = list_shapes("lstm", D, H)[0]
    shapes = {
        "hgrn": ([(D, 2 * H), (2 * H,), (H,)], [state]),
        "sru": ([(D, 4 * H), *[(H,)] * 4], [state]),
        "indrnn": ([(D, H), (H,), (H,)], [state]),
        "advantage": ([], [(N,), (N,)]),
        "cfc": ([(D + H, B), (B,), (B, 4 * H), (4 * H,)], [state]),
        "ea_lstm": ([(D, 3 * H), (H, 3 * H), (3 * H,), state], [state] * 2),
        "zoneout_lstm": (lstm_shapes, [state] * 2),
        "decoder": ([*lstm_shapes, *list_shapes("lstm", H, H)[0], (H, D), (D,)], [*[state] * 4, (N, D)]),
    }
    if name in shapes:
        return shapes[name]
    param_shapes, state_count = list_shapes(name, D, H)
    return param_shapes, [state] * state_count


@dataclass(frozen=True)
class LoopProblem:
    """A training pass of the step `name`, time first.

    Its results are the outputs, then the gradient of each float array in `params`, `carry` and `xs`.
    """

    name: str
    hidden_size: int
    params: tuple[np.ndarray, ...]
    carry: Any
    xs: Any  # None, an array or a tuple of arrays; masks are boolean
    dys: np.ndarray

    @classmethod
    def draw(cls, name: str, N: int, T: int, D: int, H: int) -> "LoopProblem":
        rng, (param_shapes, state_shapes) = np.random.default_rng(0), _list_shapes(name, N, D, H)
        params = tuple(rng.uniform(-1, 1, shape) / np.sqrt(H) for shape in param_shapes)
        states = tuple(rng.uniform(0.1, 1, shape) for shape in state_shapes)
        xs: Any = rng.standard_normal((T, N, D)) * compute_input_scale(D, H)
        if name == "advantage":
            xs = (*rng.standard_normal((2, T, N)), rng.random((T, N)) < 0.02)
        elif name == "zoneout_lstm":
            xs = (xs, *(rng.random((2, T, N, H)) < ZONEOUT_RATE))
        elif name == "decoder":
            xs = None
        dys = rng.standard_normal((T, *state_shapes[-1]))
        problem = cls(name, H, params, states if len(states) > 1 else states[0], xs, dys)
        return problem if name == "decoder" else problem.astype(np.float32)

    @classmethod
    def from_workload(cls, workload: str) -> "LoopProblem":
        name, size_name = workload.split("-")
        return cls.draw(name, *LOOP_SIZES[name][size_name])

    def astype(self, dtype: type) -> "LoopProblem":
        params, carry, xs, dys = map_leaves(lambda a: a if a.dtype == bool else a.astype(dtype), self.arguments)
        return replace(self, params=params, carry=carry, xs=xs, dys=dys)

    @property
    def arguments(self) -> tuple[Any, ...]:
        return self.params, self.carry, self.xs, self.dys

    @property
    def options(self) -> dict[str, Any]:
        """The keywords that fastrnn's scans and `jax.lax.scan` share."""
        return {"length": len(self.dys) if self.xs is None else None, "reverse": self.name == "advantage"}

    @property
    def input_weight_indices(self) -> tuple[int, ...]:
        """The indices in `params` of the matrices that multiply x."""
        return {"advantage": (), "decoder": (), "lem": (0, 3)}.get(self.name, (0,))

    def make_pass(self, step: Callable[..., Any] | None = None) -> Callable[[], Any]:
        """A function that runs the pass through `fastrnn.scan_vjp`."""
        scan_vjp = partial(fastrnn.scan_vjp, step or load_step(self.name), *self.arguments[:3], **self.options)

        def run_pass() -> Any:
            (_, ys), vjp = scan_vjp()
            return ys, vjp(None, self.dys)

        return run_pass

    @cached_property
    def expected(self) -> list[np.ndarray]:
        """fastrnn's float64 results. The peers are checked against them too, so a wrong derivative fails the row."""
        return flatten(self.astype(np.float64).make_pass()())[0]

    def check(self, results: Any, tolerance: float | None = None) -> None:
        for index, (actual, expected) in enumerate(zip(flatten(results)[0], self.expected, strict=True)):
            assert_close(actual, expected, f"{self.name}, result {index}", tolerance)
