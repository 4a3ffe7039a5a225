"""How far back in time the gradient of a layer's last output reaches, and how saturated its gates are."""

import os
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from fastrnn.engine import checks, memory
from fastrnn.engine.observers import Call, observers
from fastrnn.layers import TimeScan
from fastrnn.profiling.layer_adapters import adapt_layer, as_array
from fastrnn.profiling.layer_reach import LayerReach, Saturation
from fastrnn.profiling.probed_pass import ProbedPass, plan_built_in_pass
from fastrnn.profiling.scan_adapter import plan_scan_pass
from fastrnn.profiling.text import format_layer_name, format_table

if TYPE_CHECKING:
    from matplotlib.figure import Figure

# A gate is saturated within 5% of its range from either end, where its slope is below a fifth of the steepest.
SATURATION_BOUNDS = {"sigmoid": (0.05, 0.95), "tanh": (-0.9, 0.9), "relu": (0.0, np.inf)}


@dataclass(frozen=True)
class Reach:
    """The result of `gradient_reach`, with `layers` in the order of a stack's states. `print` it for a summary."""

    layers: list[LayerReach]

    @property
    def steps(self) -> int | None:
        """The steps that hold 99% of the gradient in every layer: the truncation length. None if it is not finite."""
        counts = [layer.steps for layer in self.layers]
        return None if None in counts else max(count or 0 for count in counts)

    def __str__(self) -> str:
        rows = [
            [layer.name, gate, f"{low:.0%}", f"{high:.0%}"]
            for layer in self.layers
            for gate, (low, high) in layer.saturation.items()
        ]
        summaries = "\n".join(f"{layer.name}: {layer.summary}" for layer in self.layers)
        if not rows:
            return summaries
        return f"{summaries}\n\n{format_table(['layer', 'gate', 'saturated low', 'saturated high'], rows)}"

    def plot(self, path: str | os.PathLike[str] | None = None) -> "Figure":
        """Draw the norms and the saturation, and save the figure if there is a path."""
        from fastrnn.profiling import plots  # matplotlib is slow to import

        figure = plots.draw_reach(self.layers, self.steps)
        if path is not None:
            plots.save_figure(figure, path)
        return figure


class _ProbeAccumulator:
    """An observer that reduces one pass's probes after each span, and so keeps one number per step."""

    def __init__(self, probed_pass: ProbedPass, lengths: np.ndarray) -> None:
        layers, self.activations = probed_pass.layers, probed_pass.activations
        self.owner, self.lengths = layers[0].options.owner, lengths
        self.norms = np.zeros((len(layers), lengths.max()))
        self.counts = np.zeros((len(layers), len(self.activations), 2))

    def compute_saturation(self, slot: int) -> dict[str, Saturation]:
        return {
            name: Saturation._make((counts / (self.lengths.sum() * node.width)).tolist())
            for (name, node), counts in zip(self.activations.items(), self.counts[slot], strict=True)
        }

    def __call__(self, call: Call) -> None:
        if call.owner is not self.owner or call.kind == "recomputation":
            return
        times = np.arange(call.steps.start, call.steps.stop)
        from_end = self.lengths[:, None] - 1 - times
        active = from_end >= 0
        if call.kind == "forward":
            nodes = self.activations.values()
            for counts, node, probe in zip(self.counts[call.slot], nodes, call.probes, strict=True):
                (low, high), values = SATURATION_BOUNDS[node.op], probe[active]
                counts += np.count_nonzero(values <= low), np.count_nonzero(values >= high)
        else:
            with np.errstate(over="ignore", under="ignore", invalid="ignore"):  # the summary reports an explosion
                squares = sum(np.einsum("nth,nth->nt", d, d, dtype=np.float64) for d in call.probes)
                distances = np.broadcast_to(times, active.shape) if call.reverse else from_end
                np.add.at(self.norms[call.slot], distances[active], np.sqrt(squares)[active] / len(active))


def gradient_reach(
    layer: Any, x: Any, dh: Any = None, *, h0: Any = None, c0: Any = None, lengths: Any = None, resets: Any = None
) -> Reach:
    """Follow the gradient of a recurrent layer's last output back through the steps of `x`.

    `layer` is one of fastrnn's NumPy layers, or an RNN, LSTM or GRU of `fastrnn.torch` or `torch.nn`. It is only read,
    and runs without dropout. `x`, `lengths`, `resets` and the initial state, zero by default, are laid out as that
    layer takes them. `dh` (N, width) is the gradient of a loss at the last output; by default each row gets a fixed
    random direction of norm 1. For a `TimeScan`, `h0` has the structure of its carry and `dh` that of its step's y.

    >>> from fastrnn.layers import TimeRNN
    >>> halving = TimeRNN(np.ones((1, 4)), np.eye(4) / 2, np.zeros(4))
    >>> reach = gradient_reach(halving, np.zeros((3, 100, 1)))
    >>> reach.layers[0].norms[:3].round(6), reach.steps
    (array([1.  , 0.5 , 0.25]), 7)
    """
    if isinstance(layer, TimeScan):
        if c0 is not None:
            raise ValueError("got c0 for a TimeScan layer; expected its whole initial state as h0")
        probed_pass, dh = plan_scan_pass(layer, x, dh, h0, lengths, resets)
    else:
        probed_pass = plan_built_in_pass(layer, adapt_layer(layer, x, h0, c0, lengths, resets))
    batch = probed_pass.layers[0].batch
    row_lengths = np.full(batch.N, batch.T) if batch.lengths is None else batch.lengths
    if not row_lengths.any():
        raise ValueError(f"x has no steps in its {batch.N} rows; expected at least one")
    memory.check_available_memory(8 * batch.T * (len(probed_pass.layers) + 2), memory.SIZE_ADVICE)

    shape = batch.N, probed_pass.output_width
    if dh is None:
        dh = np.random.default_rng(0).standard_normal(shape)
        dh /= np.linalg.norm(dh, axis=1, keepdims=True)
    accumulator = _ProbeAccumulator(probed_pass, row_lengths)
    observers.append(accumulator)
    try:
        probed_pass.run(checks.validate_shape("dh", as_array(dh), shape))
    finally:
        observers.remove(accumulator)
    return Reach(
        [
            LayerReach(
                format_layer_name(type(layer).__name__, direction.slot, direction.reverse),
                accumulator.norms[direction.slot],
                accumulator.compute_saturation(direction.slot),
            )
            for direction in probed_pass.layers
        ]
    )
