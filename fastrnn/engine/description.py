"""How a front end describes a built-in cell, its weights and a pass."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

CellState = tuple[Any, ...]


class Weights(NamedTuple):
    """One direction of one layer, or its gradients. Any strides will do, so a transposed layout is passed as `.T`.

    Wx is (D, G H), Wh is (P, G H), each bias is (G H,) or None, and Wp is (H, P) for the projected LSTM. Otherwise P
    is H. A gradient that is None is not computed.
    """

    Wx: Any
    Wh: Any
    bx: Any = None
    bh: Any = None
    Wp: Any = None


class CellWeights:
    """What a cell's step computes with: graph nodes or tensors. `gates` is the order of their column blocks.

    A `recurrent_mask` multiplies whatever Wh multiplies. A product may be limited to some adjacent gates.
    """

    def __init__(self, weights: Weights, gates: str, recurrent_mask: Any = None) -> None:
        self.weights, self.gates, self.recurrent_mask = weights, gates, recurrent_mask
        self.H = weights.Wh.shape[1] // len(gates)

    def apply_affine(self, a: Any, matrix: Any, bias: Any) -> Any:
        return a @ matrix if bias is None else a @ matrix + bias

    def select_gates(self, a: Any, gates: str | None) -> Any:
        if a is None or gates is None:
            return a
        first = min(map(self.gates.index, gates))
        return a[..., first * self.H : (first + len(gates)) * self.H]

    def multiply_input(self, x: Any, gates: str | None = None) -> Any:
        Wx, bx = self.select_gates(self.weights.Wx, gates), self.select_gates(self.weights.bx, gates)
        return self.apply_affine(x, Wx, bx)

    def multiply_state(self, h: Any, gates: str | None = None) -> Any:
        Wh, bh = self.select_gates(self.weights.Wh, gates), self.select_gates(self.weights.bh, gates)
        return self.apply_affine(h if self.recurrent_mask is None else h * self.recurrent_mask, Wh, bh)

    def project(self, h: Any) -> Any:
        return self.apply_affine(h, self.weights.Wp, None)

    def split(self, a: Any, gates: str) -> list[Any]:
        """The columns of each of `gates`, from a product that has exactly those."""
        order = [gate for gate in self.gates if gate in gates]
        return [a[..., order.index(gate) * self.H : (order.index(gate) + 1) * self.H] for gate in gates]


class Cell(NamedTuple):
    """One of `fastrnn.cells`. `gates` is the order of the weights' column blocks, such as "fgio"."""

    name: str
    step: Callable[[CellWeights, CellState, Any], CellState]
    gates: str
    has_c: bool = False
    has_projection: bool = False


class Owner:
    """Tells observers which layer a pass belongs to. The layer itself would form a cycle that keeps old tapes alive."""

    def __init__(self, name: str) -> None:
        self.name = name


class Options(NamedTuple):
    """Everything about a pass but its weights, input and initial state."""

    keep_tape: bool = True
    last_only: bool = False  # no output but the final state
    reverse: bool = False  # in a bidirectional stack the second direction runs the other way
    lengths: np.ndarray | None = None  # (N,); past its length a row is not read, keeps its state and outputs zeros
    resets: np.ndarray | None = None  # (N, T); the state does not pass between a marked step and the one before it
    mask: np.ndarray | None = None  # (N, T); where it is false a row is not read, keeps its state and outputs zeros
    batch_sizes: np.ndarray | None = None  # (T,); sequences are packed as in PyTorch, and have shape (1, total, width)
    time_first: bool = False  # lay new (N, T, width) arrays out as (T, N, width) in memory
    dropout: float = 0.0  # between the layers of a stack
    # True where that dropout keeps a value: for each later layer (T N, width) in time-first order, or (total, width).
    dropout_masks: tuple[np.ndarray, ...] | None = None
    seed: int = 0  # of that dropout, if it has no masks
    recurrent_masks: np.ndarray | None = None  # the shape of h; multiplies whatever Wh multiplies
    threads: int | None = None  # instead of `get_num_threads()`
    bfloat16: bool = False  # round the operands of products to bfloat16
    owner: Owner | None = None
    is_paired: bool = False  # the other direction runs with it, on half of the threads where that is faster
    keep_input: bool = False  # the first layer's tape holds a copy of x, so backward does not read the caller's
    has_probes: bool = False  # observers get the activations and the states' gradients at every step
    openmp_library: str | None = None  # a loaded shared library whose OpenMP threads run the pass, where that is safe
