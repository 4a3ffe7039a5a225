"""The addresses of the compiled functions that kernels call."""

import functools

import numpy as np

from fastrnn.codegen.target import HAS_BFLOAT16
from fastrnn.engine.host import get_thread_storage
from fastrnn.kernels.gemm.bfloat16 import bfloat16_strip, pair_rows
from fastrnn.kernels.gemm.blocking import product
from fastrnn.kernels.gemm.copy import copy_matrix
from fastrnn.kernels.gemm.product import MIN_TASK_FMAS, Runtime, float_strip
from fastrnn.kernels.gemm.skinny import dot_products
from fastrnn.kernels.scan import chunk, commands, loop, weights
from fastrnn.kernels.scan.layout import Functions


@functools.cache
def get_runtime(dtype: np.dtype, bfloat16: bool = False) -> Runtime:
    """`bfloat16` gives up precision for speed, so it does nothing on a CPU where it would gain none."""
    if bfloat16 and dtype != np.float32:
        raise TypeError(f"the weights have dtype {dtype}; expected float32 with bfloat16=True")
    paired = bfloat16 and HAS_BFLOAT16
    strip, stage = (bfloat16_strip, pair_rows) if paired else (float_strip, copy_matrix)
    addresses = (kernel[dtype] for kernel in (product, strip, dot_products, copy_matrix, stage))
    return Runtime._make((get_thread_storage(), *addresses, paired, MIN_TASK_FMAS))


@functools.cache
def get_scan_functions(dtype: np.dtype, is_backward: bool) -> Functions:
    forward = loop.run_direction, loop.run_group, chunk.run_chunk, commands.run_stage, weights.pack_weights
    backward = commands.accumulate_gradients, weights.reduce_gradients
    return Functions._make(
        [kernel[dtype] for kernel in forward] + [kernel[dtype] if is_backward else 0 for kernel in backward]
    )
