"""Two LSTMs that read a sequence from opposite ends."""

import operator

import numpy as np

from fastrnn.engine import Pass, checks
from fastrnn.engine.calls import run_calls
from fastrnn.layers import common
from fastrnn.layers.recurrent import Array, TimeLSTM


def _check_shapes(name: str, arrays: list[np.ndarray]) -> None:
    """Check the second direction against the first, so that an error leaves the state of both unchanged."""
    for index, array in enumerate(arrays):
        checks.get_float_dtype(f"{name}[{index}]", array)
        checks.validate_shape(f"{name}[{index}]", array, arrays[index % 3].shape)


class TimeBiLSTM:
    """xs (N, T, D) -> (N, T, 2H), the forward half first. `lengths`, `resets` and `mask` are as for `TimeLSTM`.

    >>> weights = np.zeros((3, 8)), np.zeros((2, 8)), np.zeros(8)
    >>> TimeBiLSTM(*weights, *weights).forward(np.ones((5, 7, 3))).shape
    (5, 7, 4)
    """

    def __init__(
        self,
        Wx1: np.ndarray,
        Wh1: np.ndarray,
        b1: np.ndarray,
        Wx2: np.ndarray,
        Wh2: np.ndarray,
        b2: np.ndarray,
        stateful: bool = False,
    ) -> None:
        self.forward_lstm = TimeLSTM(Wx1, Wh1, b1, stateful)
        self.backward_lstm = TimeLSTM(Wx2, Wh2, b2, stateful, reverse=True)
        for layer in self.forward_lstm, self.backward_lstm:
            layer._options = layer._options._replace(is_paired=True)
            layer._inference_options = layer._inference_options._replace(is_paired=True)
        self.params = self.forward_lstm.params + self.backward_lstm.params
        self.grads = self.forward_lstm.grads + self.backward_lstm.grads
        self._shape: tuple[int, ...] | None = None
        self._synchronized = {"params": tuple(self.params), "grads": tuple(self.grads)}
        _check_shapes("params", self.params)

    def _synchronize(self, name: str) -> None:
        """Propagate assignments between the list `name` of this layer and the lists of its two LSTMs."""
        first, second = getattr(self.forward_lstm, name), getattr(self.backward_lstm, name)
        outer, inner, previous = getattr(self, name), (*first, *second), self._synchronized[name]
        if len(outer) != 6:
            raise ValueError(f"{name} has {len(outer)} arrays; expected 6: Wx, Wh and b of each direction")
        if all(map(operator.is_, (*outer, *inner), 2 * previous)):
            return
        merged = [b if a is old else a for a, b, old in zip(outer, inner, previous, strict=True)]
        _check_shapes(name, merged)
        first[:], second[:] = merged[:3], merged[3:]
        if isinstance(outer, list):
            outer[:] = merged
        self._synchronized[name] = tuple(outer)

    def _run_directions(
        self, xs: np.ndarray, lengths: Array, resets: Array, mask: Array, keeps_tape: bool
    ) -> np.ndarray:
        self._synchronize("params")
        layers, call_iterators = (self.forward_lstm, self.backward_lstm), []
        for layer in layers:
            plan, xs, h0, c0 = layer._prepare_pass(
                xs, lengths, resets, mask, layer._options if keeps_tape else layer._inference_options
            )
            for name, state in ("h", h0), ("c", c0):  # before either direction drops its tape
                checks.validate_state(name, state, plan.h_shape, plan.dtype)
            call_iterators.append((layer._pass if keeps_tape else Pass()).iterate_forward(plan, xs, h0, c0))
        results = run_calls(*call_iterators)
        for layer, (_, h, c) in zip(layers, results, strict=True):
            layer.h, layer.c = h, c
        return np.concatenate([hs for hs, _, _ in results], axis=2)

    def forward(self, xs: np.ndarray, lengths: Array = None, resets: Array = None, mask: Array = None) -> np.ndarray:
        hs = self._run_directions(xs, lengths, resets, mask, keeps_tape=True)
        self._shape = hs.shape
        return hs

    def infer(self, xs: np.ndarray, lengths: Array = None, resets: Array = None, mask: Array = None) -> np.ndarray:
        """As `forward`, but keep nothing for `backward`."""
        return self._run_directions(xs, lengths, resets, mask, keeps_tape=False)

    def backward(self, dhs: np.ndarray, *, need_dx: bool = True) -> Array:
        """From the gradient of the outputs, overwrite `grads` and return the gradient of xs."""
        if self._shape is None:
            raise RuntimeError(common.NO_FORWARD)
        self._synchronize("grads")
        dhs, H = checks.validate_shape("dhs", dhs, self._shape), self._shape[2] // 2
        first, second = self.forward_lstm, self.backward_lstm
        (dxs, first.dh, first.dc), (reverse_dxs, second.dh, second.dc) = run_calls(
            first._pass.iterate_backward(dhs[:, :, :H], first._get_checked_gradients(), need_dx),
            second._pass.iterate_backward(dhs[:, :, H:], second._get_checked_gradients(), need_dx),
        )
        if need_dx:
            dxs += reverse_dxs
        return dxs

    def reset_state(self) -> None:
        self.forward_lstm.reset_state()
        self.backward_lstm.reset_state()
