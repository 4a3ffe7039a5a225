"""The engine as a node of PyTorch's autograd graph."""

from collections.abc import Sequence
from itertools import compress
from typing import Any

import numpy as np
import torch
from torch import Tensor, UntypedStorage

from fastrnn.engine.batch import Batch
from fastrnn.engine.dropout import apply_dropout
from fastrnn.torch import compat, fallback, ownership, routing
from fastrnn.torch.gradients import compute_gradients, validate_unchanged
from fastrnn.torch.history import SecondDerivativeHistory
from fastrnn.torch.prepared import CallConfig, PreparedCall, Results, Tensors
from fastrnn.torch.tensors import relocate_view, view_tensor
from fastrnn.torch.weights import WeightViews


class CallRunner:
    """Runs a prepared call, and records it in the graph if its options keep a tape."""

    def __init__(
        self,
        config: CallConfig,
        views: WeightViews,
        history: SecondDerivativeHistory,
        inputs: Sequence[Tensor],
        weights: Sequence[Tensor],
        autocast: bool,
    ) -> None:
        padded, self._is_recorded = (*inputs, None, None)[:3], config.options.keep_tape
        copied = ownership.select_copied_inputs(config, padded, weights, autocast) if self._is_recorded else ()
        self.prepared, self.history = PreparedCall(config, views, padded, copied), history
        self._has_copies, plan = any(copied), self.prepared.plan
        # Under autocast `torch.nn` saves converted copies of the weights, so the caller may modify the originals.
        self.weight_copier = ownership.WeightCopier() if autocast else None
        # Autograd checks the versions of the saved weights. A pass of several spans may recompute from all of them.
        self.is_saved = [not autocast] * len(weights)
        if self._is_recorded and not autocast and plan.is_one_span and compat.get_version:
            self.is_saved = ownership.select_used_weights(config, padded, weights, plan.batch.T)

    def run(self, weights: Sequence[Tensor], x: Tensor, h0: Any = None, c0: Any = None) -> Results:
        routing.count_call(routing.ENGINE)
        if not self._is_recorded:
            return self.prepared.forward(x, h0, c0)[0]
        if self._has_copies:
            x, h0, c0 = self.prepared.copy_inputs(x, h0, c0)
        return _record(self, x, h0, c0, *weights)


class Recurrence(torch.autograd.Function):
    """Returns (y, h, c). The tape shares no memory with these, so they may be modified in place."""

    @staticmethod
    def forward(ctx: Any, runner: CallRunner, x: Tensor, h0: Any, c0: Any, *weights: Tensor) -> Any:
        ctx.set_materialize_grads(False)
        ctx.runner, prepared = runner, runner.prepared
        runner.history.pass_count += 1
        if compat.get_saved_tensor_hooks():
            # Such hooks, as in torch.utils.checkpoint, exist to save memory, and cannot offload a tape.
            ctx.save_for_backward(x, h0, c0, *weights)
            ctx.tape = None
            config = prepared.config._replace(options=prepared.config.options._replace(keep_tape=False))
            return PreparedCall(config, prepared.weights, (x, h0, c0)).forward(x, h0, c0)[0]

        ctx.save_for_backward(x, h0, c0, *compress(weights, runner.is_saved))
        results, tape, x_view = prepared.forward(x, h0, c0)
        # Holding the storages keeps the views valid when another tensor is assigned to `.data`.
        storages = [x.untyped_storage(), *map(Tensor.untyped_storage, weights)]
        versions = compat.get_version and [*map(compat.get_version, weights)]
        copies = runner.weight_copier and runner.weight_copier.copy(prepared.weights)
        ctx.tape = tape, x_view, storages, [*map(UntypedStorage.data_ptr, storages)], copies, weights, versions
        return results

    @staticmethod
    @compat.exclude_from_compilation
    def backward(ctx: Any, *doutputs: Tensor | None) -> Any:
        saved = ctx.saved_tensors  # raises if one was changed in place, or if the graph was freed
        runner, tape, needed = ctx.runner, ctx.tape, ctx.needs_input_grad[1:]
        if not compat.is_graph_retained():
            ctx.runner = ctx.tape = None  # the node itself lives as long as any result does
        prepared = runner.prepared

        if reason := routing.get_backward_fallback_reason(doutputs):
            routing.count_call(reason)
            if reason == routing.SECOND_DERIVATIVE and not hasattr(ctx, "is_counted"):
                ctx.is_counted = True
                runner.history.second_derivative_count += 1
            tensors = saved if tape is None else (*saved[:3], *_validate_versions(*tape[5:]))
            if tape is not None and reason == routing.SECOND_DERIVATIVE and not compat.is_functorch_active():
                _validate_values(runner, tape, tensors, needed)
            return None, *_differentiate_in_pytorch(prepared.config, tensors, needed, doutputs)

        if tape is None:
            prepared = _prepare_again(prepared.config, saved)
            return None, *prepared.backward(prepared.weights, *prepared.forward(*saved[:3])[1:], doutputs, needed)
        return None, *prepared.backward(*_unpack_tape(runner, tape), doutputs, needed)


_record = compat.get_direct_apply(Recurrence)  # calls under torch.func use the fallback


def _prepare_again(config: CallConfig, tensors: Sequence[Any]) -> PreparedCall:
    views = WeightViews([*map(view_tensor, tensors[3:])], config.slot_count, config.direction_count)
    return PreparedCall(config, views, tensors[:3])


def _unpack_tape(runner: CallRunner, tape: Any) -> tuple[WeightViews, Any, np.ndarray]:
    """Return the weights' views, the engine's tape and the view of x, for the storages' current addresses."""
    views, (engine_tape, x_view, storages, addresses, weight_copies, _, _) = runner.prepared.weights, tape
    if [*map(UntypedStorage.data_ptr, storages)] != addresses:
        # FSDP frees the weights' storages and fills them again, and a queue moves a storage to shared memory.
        x_view = relocate_view(x_view, storages[0], addresses[0])
        # Backward does not use the values of a weight that is not saved, whose storage may therefore be freed.
        arrays = [
            relocate_view(view, storage, address) if is_saved else np.zeros_like(view)
            for view, storage, address, is_saved in zip(
                views.arrays, storages[1:], addresses[1:], runner.is_saved, strict=True
            )
        ]
        views = WeightViews(arrays, views.slot_count, views.direction_count)
    return weight_copies or views, engine_tape, x_view


def _validate_values(runner: CallRunner, tape: Any, tensors: Sequence[Any], needed: tuple[bool, ...]) -> None:
    """Raise RuntimeError unless repeating the forward pass gives the tape's gradients, bit for bit."""
    repeated = _prepare_again(runner.prepared.config, tensors)
    results, repeated_tape, x_view = repeated.forward(*tensors[:3])
    ones = [None if result is None else torch.ones_like(result) for result in results]
    expected = runner.prepared.backward(*_unpack_tape(runner, tape), ones, needed)
    actual = repeated.backward(repeated.weights, repeated_tape, x_view, ones, needed)
    pairs = compress(zip(actual, expected, strict=True), needed)
    validate_unchanged([(view_tensor(a), view_tensor(b)) for a, b in pairs if a is not None and b is not None])


def _validate_versions(weights: Sequence[Tensor], versions: list[int] | None) -> Sequence[Tensor]:
    """Repeating the forward pass needs the values of all the weights, saved or not."""
    if versions and [*map(compat.get_version, weights)] != versions:
        raise RuntimeError("a weight needed for this gradient has been modified by an inplace operation since forward")
    return weights


def _get_dropout_scales(config: CallConfig, x: Tensor, width: int) -> list[Tensor]:
    """Return the engine's dropout factors for the input of each layer after the first, in the layout of x."""
    batch, scales = Batch(config.layout.to_engine(view_tensor(x)), config.options), []
    for layer in range(1, config.slot_count // config.direction_count):
        scale = np.ones(batch.get_shape(batch.steps, width), view_tensor(x).dtype)
        apply_dropout(scale, batch, 0, layer, config.options)
        scales.append(torch.from_numpy(config.layout.from_engine(scale)))
    return scales


def _differentiate_in_pytorch(
    config: CallConfig, saved: Sequence[Any], needed: Sequence[bool], doutputs: Sequence[Any]
) -> Tensors:
    """Recompute the pass in PyTorch's operations, whose gradients can be differentiated or batched."""
    with torch.enable_grad(), torch.autocast("cpu", enabled=False):
        # New aliases keep the derivatives partial where one input was computed from another, or is the same tensor.
        x, h0, c0, *weights = inputs = [
            t.view_as(t) if is_needed else t for t, is_needed in zip(saved, needed, strict=True)
        ]
        width = config.direction_count * weights[1].shape[1]
        scales = _get_dropout_scales(config, saved[0], width) if config.options.dropout else None
        outputs = fallback.run_pass(config, x, h0, c0, weights, scales)
    return compute_gradients(outputs, doutputs, inputs, needed)
