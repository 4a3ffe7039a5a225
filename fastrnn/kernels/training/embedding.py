"""Embedding lookup and gradient accumulation. As in NumPy, a negative id counts from the end."""

from fastrnn.codegen.jit import python_entry_point
from fastrnn.codegen.values import Integers, Matrix
from fastrnn.codegen.view import make_null_view
from fastrnn.kernels.rows import set_row


@python_entry_point
def gather(count: int, V: int, D: int, ids: Integers, rows: Matrix, W: Matrix) -> int:
    """rows[k] = W[ids[k]]. Returns -1, or the index of an id that is out of range."""
    for k in range(count):
        if not -V <= ids[k] < V:
            return k
        set_row(D, rows[k], W[ids[k] + V if ids[k] < 0 else ids[k]], make_null_view(W[0]))
    return -1


@python_entry_point
def scatter(count: int, V: int, D: int, ids: Integers, drows: Matrix, dW: Matrix) -> None:
    """dW[ids[k]] += drows[k], for ids that `gather` accepted."""
    for k in range(count):
        row = dW[ids[k] + V if ids[k] < 0 else ids[k]]
        set_row(D, row, drows[k], row)
