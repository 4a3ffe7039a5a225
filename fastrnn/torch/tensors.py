"""NumPy views of tensors' memory, and allocators of result tensors.

`Tensor.numpy` and `torch.from_numpy` both leave a storage that can never be resized, which breaks FSDP and `out=`. So
PyTorch allocates every tensor, and the engine gets arrays over raw addresses. Such a view owns nothing: it may be read
only while its storage is alive and has not moved.
"""

import ctypes
import functools
import math
import sys
from collections.abc import Callable, Sequence
from sys import getrefcount
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, UntypedStorage

from fastrnn.engine import memory, pool
from fastrnn.torch import compat

Transform = Callable[[Any], Any]  # from the view of a tensor to a view that starts at the same address
Viewer = Callable[[int], np.ndarray]  # from an address
Allocator = Callable[[], tuple[Any, Any]]  # returns an uninitialised tensor and a view of it

_DTYPES: dict[torch.dtype, np.dtype] = {torch.float32: np.dtype(np.float32), torch.float64: np.dtype(np.float64)}
_FIRST_ADDRESS = 64  # NumPy treats a null pointer as no buffer
_ADDRESS_SPACE = memoryview((ctypes.c_char * (sys.maxsize - _FIRST_ADDRESS)).from_address(_FIRST_ADDRESS))


def _view_storage(
    storage: UntypedStorage, byte_offset: int, shape: Sequence[int], byte_strides: Sequence[int], dtype: np.dtype
) -> np.ndarray:
    if 0 in shape:
        return np.empty(shape, dtype)
    start, byte_count = storage.data_ptr() - _FIRST_ADDRESS, storage.nbytes()
    try:
        if start < 0 or not byte_count:
            raise ValueError
        return np.ndarray(shape, dtype, _ADDRESS_SPACE[start : start + byte_count], byte_offset, byte_strides)
    except (TypeError, ValueError):
        raise RuntimeError(
            f"a tensor of shape {tuple(shape)} does not fit its storage of {byte_count} bytes; expected a storage "
            "that has not been freed or shrunk"
        ) from None


def view_tensor(tensor: Tensor) -> np.ndarray:
    """Return a view of a plain, strided CPU tensor. Raise RuntimeError if its storage is too small."""
    dtype = _DTYPES[tensor.dtype]
    byte_strides = [stride * dtype.itemsize for stride in tensor.stride()]
    byte_offset = int(tensor.storage_offset()) * dtype.itemsize
    return _view_storage(tensor.untyped_storage(), byte_offset, tensor.shape, byte_strides, dtype)


def relocate_view(view: np.ndarray, storage: UntypedStorage, old_address: int) -> np.ndarray:
    """Return the same elements of `storage`, which was at `old_address` when `view` was made."""
    return _view_storage(storage, view.ctypes.data - old_address, view.shape, view.strides, view.dtype)


def make_viewer(example: np.ndarray) -> Viewer:
    """Return a function that views the memory at an address with the shape, strides and dtype of `example`."""
    shape, strides, dtype = example.shape, example.strides, example.dtype
    if not example.size:
        return lambda address: np.empty(shape, dtype)
    return lambda address: np.ndarray(shape, dtype, _ADDRESS_SPACE, address - _FIRST_ADDRESS, strides)


class _StorageEntry(pool.PoolEntry):
    """A pooled storage. Tensors hold it in C++, and `untyped_storage()` returns this same Python object."""

    __slots__ = ()

    def acquire(self) -> UntypedStorage | None:
        storage = super().acquire()
        # Another thread may exchange its tensor for the storage between the two counts, so count references again.
        if storage is None or compat.get_storage_use_count(storage) != 1 or getrefcount(self.buffer) != 3:
            return None
        # Its last owner may have called numpy(), share_memory_() or resize_().
        if storage.resizable() and not storage.is_shared() and storage.nbytes() == self.byte_count:
            return storage
        pool.remove(self)
        return None


def _make_pooled_allocator(byte_count: int) -> Callable[[Sequence[int], Sequence[int], torch.dtype], Tensor]:
    """Storages have the exact size, since `torch.save` writes all of one."""
    key, last_identifier, is_repeated = (UntypedStorage, byte_count), -1, False

    def allocate(shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype) -> Tensor:
        nonlocal last_identifier, is_repeated
        storage, last_identifier = pool.acquire(key, last_identifier)
        if storage is not None:
            return compat.allocate_strided((0,), (1,), dtype).set_(storage, 0, shape, strides)
        tensor = compat.allocate_strided(shape, strides, dtype)
        if is_repeated:  # sizes that occur once, as packed batches do, are left to malloc
            entry = _StorageEntry(key, tensor.untyped_storage(), byte_count)
            pool.insert(entry, memory.get_pool_limit())
            last_identifier = entry.identifier
        is_repeated = True
        return tensor

    return allocate


class TensorFormat(NamedTuple):
    """A shape, strides and dtype, as the allocator of such tensors and the viewer of their memory."""

    allocate: Allocator
    view: Viewer


@functools.lru_cache(maxsize=256)
def get_format(shape: tuple[int, ...], dtype: torch.dtype, transform: Transform, swap_axes: bool) -> TensorFormat:
    """Return the format of contiguous tensors, or with `swap_axes` of ones whose second axis is outermost."""
    sizes = [shape[1], shape[0], *shape[2:]] if swap_axes else shape
    dense = [math.prod([max(1, size) for size in sizes[axis + 1 :]]) for axis in range(len(sizes))]
    strides = (dense[1], dense[0], *dense[2:]) if swap_axes else tuple(dense)

    array_dtype, count = _DTYPES[dtype], math.prod(shape)
    example = transform(np.ndarray(shape, array_dtype, _ADDRESS_SPACE, 0, [s * array_dtype.itemsize for s in strides]))
    view_shape, view_strides = example.shape, example.strides
    is_pooled = count >= memory.MIN_POOLED_OUTPUT_SIZE and compat.CAN_COUNT_STORAGE_USES
    allocate_tensor = _make_pooled_allocator(count * array_dtype.itemsize) if is_pooled else compat.allocate_strided

    def allocate() -> tuple[Tensor, np.ndarray]:
        tensor = allocate_tensor(shape, strides, dtype)
        offset = tensor.data_ptr() - _FIRST_ADDRESS if count else 0
        return tensor, np.ndarray(view_shape, array_dtype, _ADDRESS_SPACE, offset, view_strides)

    return TensorFormat(allocate, make_viewer(example))


# The format of an absent result.
NO_FORMAT = TensorFormat(lambda: (None, None), lambda address: np.empty(0))
