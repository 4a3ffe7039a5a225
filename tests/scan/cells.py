"""The example cells of docs/cells.md, executed from that page, and random arguments for them."""

import re
from types import SimpleNamespace

import numpy as np

from tests.processes import ROOT

PAGE = ROOT / "docs" / "cells.md"


def load_cells(library=np, **overrides):
    """The page's step functions, with `np` bound to `library`. `overrides` replace functions such as `sigmoid`."""
    (source,) = re.findall(r"^## Examples\n.*?^```python\n(.*?)^```", PAGE.read_text("utf-8"), re.DOTALL | re.MULTILINE)
    namespace = {"np": library}
    exec(source, namespace)
    namespace.update(overrides)
    return SimpleNamespace(**namespace)


def list_shapes(name, D, H):
    """The parameter shapes and the state count."""
    gate_count = {"lstm": 4, "layer_norm_lstm": 4, "peephole_lstm": 4, "slstm": 4, "layer_norm_gru": 3, "lem": 3}.get(
        name, 1
    )
    affine = [(D, gate_count * H), (H, gate_count * H), (gate_count * H,)]
    return {
        "lstm": (affine, 2),
        "layer_norm_lstm": ([*affine, (4 * H,), (4 * H,), (H,), (H,)], 2),
        "layer_norm_gru": ([*affine, (3 * H,), (3 * H,)], 1),
        "peephole_lstm": ([*affine, (3, H)], 2),
        "slstm": (affine, 4),
        "min_gru": ([(D, 2 * H), (2 * H,)], 1),
        "ctrnn": ([*affine, (H,)], 1),
        "lem": ([*affine, (D, H), (H, H), (H,)], 2),
        "cfc": ([(D + H, H), (H,), (H, 4 * H), (4 * H,)], 1),
    }[name]


CELL_NAMES = ("lstm", "layer_norm_lstm", "layer_norm_gru", "peephole_lstm", "slstm", "min_gru", "ctrnn", "lem", "cfc")


def draw_arguments(name, N, T, D, H, dtype, seed=0):
    """Parameters, a carry, time-first inputs and the gradient of the outputs."""
    rng, (shapes, state_count) = np.random.default_rng(seed), list_shapes(name, D, H)
    params = tuple((rng.uniform(-1, 1, shape) / np.sqrt(H)).astype(dtype) for shape in shapes)
    carry = tuple(rng.uniform(0.1, 1, (N, H)).astype(dtype) for _ in range(state_count))
    xs = (rng.standard_normal((T, N, D)) * min(1.0, (H / D) ** 0.5)).astype(dtype)
    return params, carry[0] if state_count == 1 else carry, xs, rng.standard_normal((T, N, H)).astype(dtype)
