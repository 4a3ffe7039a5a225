"""The values that kernels compute with, as readers and type checkers see them.

These classes are annotations only. `vector.py` and `view.py` give them their meaning in compiled code.
"""

from typing import Any, Protocol, Self


class Vector(Protocol):
    """One register of floats. A scalar operand is rounded to the vector's type and broadcast."""

    def __add__(self, other: "Vector | float") -> "Vector": ...
    def __radd__(self, other: float) -> "Vector": ...
    def __sub__(self, other: "Vector | float") -> "Vector": ...
    def __rsub__(self, other: float) -> "Vector": ...
    def __mul__(self, other: "Vector | float") -> "Vector": ...
    def __rmul__(self, other: float) -> "Vector": ...
    def __truediv__(self, other: "Vector | float") -> "Vector": ...
    def __rtruediv__(self, other: float) -> "Vector": ...
    def __neg__(self) -> "Vector": ...
    def __abs__(self) -> "Vector": ...
    def __lt__(self, other: "Vector | float") -> "Mask": ...
    def __le__(self, other: "Vector | float") -> "Mask": ...
    def __gt__(self, other: "Vector | float") -> "Mask": ...
    def __ge__(self, other: "Vector | float") -> "Mask": ...


class Mask(Protocol):
    """The result of comparing vectors, for `where`."""


class Lanes(Protocol):
    """An index that selects up to one vector of adjacent elements. Made by `lanes(start, count)`."""


class View(Protocol):
    """An address and strides in bytes. It has no shape and checks no bounds.

    An integer index drops an axis, `start:` moves along one, and `Lanes` as the last index reads or writes a `Vector`.
    `Lanes` need a dense view; lanes past their count read as zero and are not written.
    """

    is_present: bool  # False for the view that stands for None
    is_dense: bool  # the last axis has unit stride
    strides: tuple[int, ...]
    itemsize: int

    @property
    def T(self) -> Self: ...
    def __getitem__(self, index: Any) -> Any: ...
    def __setitem__(self, index: Any, value: Any) -> None: ...


class Row(View, Protocol):
    """One axis, of the float type that the kernel is compiled for."""


class Matrix(View, Protocol):
    """Two axes, of the float type that the kernel is compiled for."""


class View3D(View, Protocol):
    """Three axes, of the float type that the kernel is compiled for."""


class Integers(View, Protocol):
    """One axis of int64."""


class Flags(View, Protocol):
    """Two axes of bool."""
