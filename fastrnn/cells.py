"""The built-in cells, as step functions. Each takes the state (h,) or (h, c) and returns the next, whose h is y.

They use only operators and methods that graph nodes and PyTorch's tensors share, so they run on either.
"""

from typing import Any

from fastrnn.engine.description import Cell, CellState, CellWeights


def step_rnn_tanh(w: CellWeights, state: CellState, x: Any) -> CellState:
    (a,) = w.split(w.multiply_input(x) + w.multiply_state(state[0]), "h")
    return (a.tanh(),)


def step_rnn_relu(w: CellWeights, state: CellState, x: Any) -> CellState:
    (a,) = w.split(w.multiply_input(x) + w.multiply_state(state[0]), "h")
    return (a.relu(),)


def step_lstm(w: CellWeights, state: CellState, x: Any) -> CellState:
    h, c = state
    i, f, g, o = w.split(w.multiply_input(x) + w.multiply_state(h), "ifgo")
    c = f.sigmoid() * c + i.sigmoid() * g.tanh()
    return o.sigmoid() * c.tanh(), c


def step_projected_lstm(w: CellWeights, state: CellState, x: Any) -> CellState:
    h, c = step_lstm(w, state, x)
    return w.project(h), c


def step_gru(w: CellWeights, state: CellState, x: Any) -> CellState:
    """The reset gate applies before the product."""
    (h,) = state
    z, r = w.split(w.multiply_input(x, "zr") + w.multiply_state(h, "zr"), "zr")
    (n,) = w.split(w.multiply_input(x, "n") + w.multiply_state(r.sigmoid() * h, "n"), "n")
    z = z.sigmoid()
    return ((1 - z) * h + z * n.tanh(),)


def step_gru_reset_after(w: CellWeights, state: CellState, x: Any) -> CellState:
    """The GRU of PyTorch and Keras."""
    (h,) = state
    (xz, xr, xn), (hz, hr, hn) = w.split(w.multiply_input(x), "zrn"), w.split(w.multiply_state(h), "zrn")
    z, n = (xz + hz).sigmoid(), (xn + (xr + hr).sigmoid() * hn).tanh()
    return ((1 - z) * n + z * h,)


RNN_TANH = Cell("rnn_tanh", step_rnn_tanh, "h")
RNN_RELU = Cell("rnn_relu", step_rnn_relu, "h")
LSTM = Cell("lstm", step_lstm, "fgio", has_c=True)
GRU = Cell("gru", step_gru, "zrn")
GRU_RESET_AFTER = Cell("gru_reset_after", step_gru_reset_after, "zrn")

# By a module's `mode`. Profiling needs them too, where PyTorch may be missing.
TORCH_CELLS = {
    "LSTM": LSTM._replace(gates="ifgo"),
    "GRU": GRU_RESET_AFTER._replace(gates="rzn"),
    "RNN_TANH": RNN_TANH,
    "RNN_RELU": RNN_RELU,
}
TORCH_PROJECTED_LSTM = Cell("projected_lstm", step_projected_lstm, "ifgo", has_c=True, has_projection=True)
