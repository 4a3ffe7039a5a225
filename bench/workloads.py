"""The shapes that are timed, their data and their expected results."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from reference import sequence
from reference.cells import CELLS, Array, Weights
from tests.compare import assert_close

SHAPES = {  # N, T, D, H
    "tiny": (8, 10, 1, 20),
    "sine": (10, 50, 1, 20),
    "temperature": (20, 25, 1, 100),
    "stream": (1, 10000, 8, 32),
    "amp": (50, 1000, 1, 32),
    "activity": (64, 128, 9, 64),
    "agent": (8, 128, 64, 128),
    "river": (256, 365, 31, 128),
    "words": (20, 35, 200, 200),
    "wide": (64, 100, 512, 512),
}
# The peers' three cells, by the reference's names.
PEER_CELLS = {"lstm": "lstm", "gru": "gru_reset_after", "rnn": "rnn_tanh"}
WORKLOADS = [f"{shape}-{cell}" for shape in SHAPES for cell in PEER_CELLS]
# A peer's check only has to prove that it computes the same function. fastrnn is held to the tests' tolerance.
PEER_TOLERANCE = 1e-4

Results = Mapping[str, Array | None]


def compute_input_scale(D: int, H: int) -> float:
    """Weights shrink with H alone. Many inputs would saturate few units, and float32 derivatives are then noise."""
    return min(1.0, (H / D) ** 0.5)


@dataclass(frozen=True)
class Problem:
    """A pass of one layer: x (N, T, D) and dy (N, T, H), with weights in the reference's layout."""

    cell: str
    weights: Weights
    x: Array
    dy: Array
    h0: Array | None = None
    lengths: Array | None = None

    @classmethod
    def draw(cls, cell: str, N: int, T: int, D: int, H: int, dtype: type = np.float32) -> "Problem":
        rng = np.random.default_rng(0)
        columns = CELLS[cell].gates * H
        biases = [(columns,)] * (2 if cell == "gru_reset_after" else 1)
        arrays = [rng.uniform(-1, 1, shape) / np.sqrt(H) for shape in ((D, columns), (H, columns), *biases)]
        x, dy = rng.standard_normal((N, T, D)) * compute_input_scale(D, H), rng.standard_normal((N, T, H))
        return cls(cell, Weights(*(array.astype(dtype) for array in arrays)), x.astype(dtype), dy.astype(dtype))

    @classmethod
    def from_workload(cls, workload: str, dtype: type = np.float32) -> "Problem":
        shape, cell = workload.split("-")
        return cls.draw(PEER_CELLS[cell], *SHAPES[shape], dtype)

    def list_variants(self) -> list["Problem"]:
        """This problem and, for a GRU, the same data for the form that resets before the product."""
        if self.cell != "gru_reset_after":
            return [self]
        return [self, replace(self, cell="gru", weights=self.weights._replace(bh=None))]

    @property
    def forward_flops(self) -> int:
        """Matrix products only."""
        N, T, _ = self.x.shape
        return 2 * N * T * (self.weights.Wx.size + self.weights.Wh.size)

    @property
    def flops(self) -> int:
        """Each forward product has two in the backward pass."""
        return 3 * self.forward_flops

    def solve(self, weights: Weights, x: Array) -> Results:
        """A forward and backward pass of the reference."""
        y, _, _, tape = sequence.forward(self.cell, weights, x, self.h0, lengths=self.lengths)
        gradients = sequence.backward(tape, self.dy)
        return make_results(y, gradients.dx, gradients.dweights)

    @cached_property
    def expected(self) -> Results:
        weights = Weights._make(None if w is None else w.astype(np.float64) for w in self.weights)
        return self.solve(weights, self.x.astype(np.float64))

    def make_check(self, read: Callable[[Any], Results], tolerance: float | None = None) -> Callable[[Any], None]:
        """An implementation's check. `read` names the parts of its result and puts them in the reference's layout."""

        def check(result: Any) -> None:
            for name, actual in read(result).items():
                assert_close(actual, self.expected[name], name, tolerance)

        return check


def make_results(y: Array, dx: Array, dweights: Weights) -> Results:
    return {"y": y, "dx": dx} | {f"d{name}": array for name, array in dweights._asdict().items()}


def reorder_gates(array: Array, gate_order: tuple[int, ...]) -> Array:
    """Split the last axis into equal gates, and concatenate them in `gate_order`."""
    parts = np.split(array, len(gate_order), axis=-1)
    return np.concatenate([parts[gate] for gate in gate_order], axis=-1)
