"""Recurrent layers over whole sequences, batch first."""

import operator
from typing import Any, Literal

import numpy as np

from fastrnn import cells
from fastrnn.engine import Cell, ExecutionPlan, Options, Owner, Pass, Stream, Weights, checks
from fastrnn.layers.common import convert_weights

Array = np.ndarray | None
_UNBOUND = None, None, None
_PARAM_NAMES = "Wx", "Wh", "b"


def _make_views(arrays: Weights) -> Weights:
    """Views share the caller's data, but keep the validated shapes if the caller reshapes its arrays."""
    return Weights._make(None if array is None else np.asarray(array)[...] for array in arrays)


class Recurrent:
    """The base class of the recurrent layers. They compute in the weights' type, float32 or float64.

    `params` holds the caller's own arrays, which are read on every call, and `backward` overwrites the arrays in
    `grads`. After `forward`, `h` and `c` hold the last state; after `backward`, `dh` and `dc` hold the gradient of the
    first. A call that raises TypeError or ValueError leaves all of them as they were.
    """

    _cell: Cell
    _last_only = False

    def __init__(
        self,
        Wx: np.ndarray,
        Wh: np.ndarray,
        b: np.ndarray,
        stateful: bool = False,
        *,
        reverse: bool = False,
        bfloat16: bool = False,
        threads: int | None = None,
    ) -> None:
        if threads is not None and operator.index(threads) < 1:
            raise ValueError(f"threads is {threads}; expected None or at least 1")
        self.params = [Wx, Wh, b]
        self._bind_params()
        self.grads = [np.zeros_like(param) for param in self._bound_params]
        self._bound_grads: tuple[Any, ...] = _UNBOUND
        self.stateful = stateful
        self.h: Array = None
        self.c: Array = None
        self.dh: Array = None
        self.dc: Array = None
        self._pass = Pass()
        self._plan: ExecutionPlan | None = None
        self._options = Options(
            last_only=self._last_only,
            keep_input=True,
            reverse=reverse,
            bfloat16=bfloat16,
            threads=threads,
            owner=Owner(type(self).__name__),
        )
        self._inference_options = self._options._replace(keep_tape=False, keep_input=False)

    def __getstate__(self) -> dict[str, Any]:
        """A pass holds addresses in this process, and a copy of a view is no longer a view."""
        cleared = dict.fromkeys(("_plan", "_weights", "_gradients"))
        return self.__dict__ | cleared | {"_pass": Pass(), "_bound_params": _UNBOUND, "_bound_grads": _UNBOUND}

    def _bind_params(self) -> None:
        params = convert_weights(_PARAM_NAMES, self.params)  # a converted copy makes the next call bind again
        weights = self._as_weights(params)
        checks.validate_weights(self._cell, weights)
        self._weights, self._bound_params = _make_views(weights), tuple(params)

    def _bind_grads(self, weights: Any) -> None:
        gradients = self._as_weights(self.grads)
        checks.validate_gradients(weights, gradients)
        self._gradients, self._bound_grads = _make_views(gradients), (*self.grads, weights)

    def _as_weights(self, arrays: list[np.ndarray]) -> Weights:
        Wx, Wh, b = arrays
        return Weights(Wx, Wh, b)

    def _prepare_pass(
        self, xs: np.ndarray, lengths: Array, resets: Array, mask: Array, options: Options
    ) -> tuple[ExecutionPlan, np.ndarray, Array, Array]:
        """The arguments of `Pass.forward`."""
        if lengths is not None or resets is not None or mask is not None:
            options = options._replace(lengths=lengths, resets=resets, mask=mask)
        h0, c0 = (self.h, self.c) if self.stateful else (None, None)
        (Wx, Wh, b), bound = self.params, self._bound_params
        if Wx is not bound[0] or Wh is not bound[1] or b is not bound[2]:
            self._bind_params()
        plan = self._plan
        if plan is None or not plan.is_valid_for(self._weights, xs, options):
            xs = checks.as_real_array("xs", xs)
            plan = self._plan = ExecutionPlan(self._cell, self._weights, xs, options)
        return plan, xs, h0, c0

    def forward(self, xs: np.ndarray, lengths: Array = None, resets: Array = None, mask: Array = None) -> np.ndarray:
        """Map xs (N, T, D) to the hidden state at each step (N, T, H).

        Past its entry in `lengths` (N,), and where `mask` (N, T) is false, a row is not read, outputs zeros and keeps
        its state. Where `resets` (N, T) is true, the state does not pass between that step and the one before. The
        caller may reuse xs afterwards, unless a copy of it exceeds the memory budget: `backward` then raises
        RuntimeError if xs has changed.
        """
        plan, xs, h0, c0 = self._prepare_pass(xs, lengths, resets, mask, self._options)
        hs, self.h, self.c = self._pass.forward(plan, xs, h0, c0)
        return self.h.copy() if hs is None else hs

    def infer(self, xs: np.ndarray, lengths: Array = None, resets: Array = None, mask: Array = None) -> np.ndarray:
        """As `forward`, but keep nothing for `backward`, which still refers to the last `forward`."""
        hs, self.h, self.c = Pass().forward(*self._prepare_pass(xs, lengths, resets, mask, self._inference_options))
        return self.h.copy() if hs is None else hs

    def _get_checked_gradients(self) -> Weights:
        current_pass = self._pass
        if current_pass.tape is None:
            raise RuntimeError(checks.NO_TAPE)
        (dWx, dWh, db), weights, bound = self.grads, current_pass.plan.weights, self._bound_grads
        is_bound = weights is bound[-1] and dWx is bound[0] and dWh is bound[1] and db is bound[2]
        if not (is_bound and dWx.flags.writeable and dWh.flags.writeable and db.flags.writeable):
            self._bind_grads(weights)
        return self._gradients

    def _backward(self, dhs: Array, dh: Array, dc: Array, need_dx: bool) -> Array:
        dxs, self.dh, self.dc = self._pass.backward(dhs, dh, dc, self._get_checked_gradients(), need_dx, True, True)
        return dxs

    def backward(self, dhs: Array, dh: Array = None, dc: Array = None, *, need_dx: bool = True) -> Array:
        """From the gradient of the outputs, and optionally of the last h and c, fill `grads` and return that of xs."""
        if dhs is None and dh is None and dc is None:
            raise TypeError("dhs is None; expected the gradient of the outputs")
        return self._backward(dhs, dh, dc, need_dx)

    def frozen(self) -> Stream:
        """A snapshot of the weights, and of a stateful layer's state, for fast inference one step at a time."""
        stream = Stream(self._cell, self._as_weights(convert_weights(_PARAM_NAMES, self.params)), self._options)
        if self.stateful:
            stream.set_state(self.h, self.c)
        return stream

    def set_state(self, h: Array, c: Array = None) -> None:
        self.h, self.c = h, c

    def reset_state(self) -> None:
        self.h = self.c = None


class TimeRNN(Recurrent):
    """h' = tanh(x Wx + h Wh + b), or ReLU in its place. Wx is (D, H), Wh is (H, H) and b is (H,).

    >>> layer = TimeRNN(np.ones((1, 1)), np.ones((1, 1)), np.zeros(1), nonlinearity="relu")
    >>> layer.forward([[[1], [2], [4]]]).ravel()
    array([1., 3., 7.])
    """

    def __init__(
        self,
        Wx: np.ndarray,
        Wh: np.ndarray,
        b: np.ndarray,
        stateful: bool = False,
        *,
        nonlinearity: Literal["tanh", "relu"] = "tanh",
        **options: Any,
    ) -> None:
        if nonlinearity not in ("tanh", "relu"):
            raise ValueError(f"nonlinearity is {nonlinearity!r}; expected 'tanh' or 'relu'")
        self._cell = cells.RNN_TANH if nonlinearity == "tanh" else cells.RNN_RELU
        super().__init__(Wx, Wh, b, stateful, **options)


class TimeLSTM(Recurrent):
    """c' = f c + i g and h' = o tanh(c'). Wx (D, 4H), Wh (H, 4H) and b (4H,) have the column blocks f, g, i, o.

    >>> layer = TimeLSTM(np.zeros((3, 8)), np.zeros((2, 8)), np.zeros(8))
    >>> hs = layer.forward(np.ones((5, 7, 3)))
    >>> hs.shape, layer.backward(np.ones_like(hs)).shape
    ((5, 7, 2), (5, 7, 3))
    """

    _cell = cells.LSTM


class TimeGRU(Recurrent):
    """n = tanh(x Wxn + (r h) Whn + bn) and h' = (1 - z) h + z n.

    Wx (D, 3H), Wh (H, 3H) and b (3H,) have the column blocks z, r, n.
    With `reset_after` it is the GRU of Keras and PyTorch: b is (2, 3H), the input bias above the recurrent one,
    n = tanh(x Wxn + bxn + r (h Whn + bhn)) and h' = (1 - z) n + z h.

    >>> layer = TimeGRU(np.zeros((1, 3)), np.zeros((1, 3)), np.array([[0, 0, 0], [0, 0, 1.0]]), reset_after=True)
    >>> layer.forward(np.zeros((1, 1, 1))).round(6)
    array([[[0.231059]]])
    """

    def __init__(
        self,
        Wx: np.ndarray,
        Wh: np.ndarray,
        b: np.ndarray,
        stateful: bool = False,
        *,
        reset_after: bool = False,
        **options: Any,
    ) -> None:
        self._cell, self._has_two_biases = cells.GRU_RESET_AFTER if reset_after else cells.GRU, reset_after
        super().__init__(Wx, Wh, b, stateful, **options)

    def _as_weights(self, arrays: list[np.ndarray]) -> Weights:
        Wx, Wh, b = arrays
        if not self._has_two_biases:
            return Weights(Wx, Wh, b)
        if not isinstance(b, np.ndarray) or b.ndim != 2 or len(b) != 2:
            raise ValueError(
                f"b has shape {np.shape(b)}; expected (2, 3H) for reset_after: the input and recurrent biases"
            )
        return Weights(Wx, Wh, b[0], b[1])
