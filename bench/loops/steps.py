"""The step functions that docs/cells.md lacks, written in NumPy. `load_step` binds any step to another library."""

from collections.abc import Callable
from types import FunctionType
from typing import Any

import numpy as np

from tests.scan.cells import load_cells

_DOCUMENTED_CELLS = load_cells()
sigmoid, lstm = _DOCUMENTED_CELLS.sigmoid, _DOCUMENTED_CELLS.lstm


def load_step(name: str, library: Any = np, **overrides: Callable[..., Any]) -> Callable[..., Any]:
    """The step `name`, with `np` bound to `library`. `overrides` are its native `sigmoid`, `relu` and `normalize`."""
    namespace = {"relu": relu} | vars(load_cells(library, **overrides))
    return namespace.get(name) or FunctionType(globals()[name].__code__, namespace)


def relu(a):
    return np.maximum(a, 0)


def hgrn(params, h, x):  # Qin, Yang and Zhong, 2023, with a real state
    W, b, lower_bound = params
    f, candidate = np.split(x @ W + b, 2, axis=-1)
    f = lower_bound + (1 - lower_bound) * sigmoid(f)
    h = f * h + (1 - f) * candidate * sigmoid(candidate)
    return h, h


def sru(params, c, x):  # Lei et al., 2018, with a projected skip connection, since D differs from H
    W, vf, vr, bf, br = params
    candidate, f, r, skip = np.split(x @ W, 4, axis=-1)
    f, r = sigmoid(f + vf * c + bf), sigmoid(r + vr * c + br)
    c = candidate + f * (c - candidate)
    return c, skip + r * (c - skip)


def indrnn(params, h, x):  # Li et al., 2018
    W, u, b = params
    h = relu(x @ W + u * h + b)
    return h, h


def advantage(params, carry, x):  # generalised advantage estimation; Schulman et al., 2016
    (estimate, next_value), (reward, value, is_terminal) = carry, x
    estimate = reward - value + np.where(is_terminal, 0.0, 0.99 * (next_value + 0.95 * estimate))
    return (estimate, value), estimate


def ea_lstm(params, carry, x):  # Kratzert et al., 2019; the input gate i is constant for each row
    (Wx, Wh, b, i), (h, c) = params, carry
    f, g, o = np.split(x @ Wx + h @ Wh + b, 3, axis=-1)
    c = sigmoid(f) * c + i * np.tanh(g)
    h = sigmoid(o) * np.tanh(c)
    return (h, c), h


def zoneout_lstm(params, carry, inputs):  # Krueger et al., 2017
    (h, c), (x, keeps_h, keeps_c) = carry, inputs
    (next_h, next_c), _ = lstm(params, carry, x)
    h, c = np.where(keeps_h, h, next_h), np.where(keeps_c, c, next_c)
    return (h, c), h


def decoder(params, carry, _):  # two LSTM layers and a linear output, which is the next input
    first, h = lstm(params[:3], carry[:2], carry[4])
    second, h = lstm(params[3:6], carry[2:4], h)
    y = h @ params[6] + params[7]
    return (*first, *second, y), y


def lstm_gate_by_gate(params, carry, x):
    (Wf, Wg, Wi, Wo, Uf, Ug, Ui, Uo, bf, bg, bi, bo), (h, c) = params, carry
    f = sigmoid(x @ Wf + h @ Uf + bf)
    g = np.tanh(x @ Wg + h @ Ug + bg)
    i = sigmoid(x @ Wi + h @ Ui + bi)
    o = sigmoid(x @ Wo + h @ Uo + bo)
    c = f * c + i * g
    h = o * np.tanh(c)
    return (h, c), h


def lstm_with_concatenation(params, carry, x):
    (W, b), (h, c) = params, carry
    f, g, i, o = np.split(np.concatenate([x, h], axis=-1) @ W + b, 4, axis=-1)
    c = sigmoid(f) * c + sigmoid(i) * np.tanh(g)
    h = sigmoid(o) * np.tanh(c)
    return (h, c), h
