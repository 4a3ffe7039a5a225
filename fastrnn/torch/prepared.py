"""A module's call in the engine's terms, prepared once for all tensors that have the same metadata."""

from collections.abc import Sequence
from itertools import compress
from operator import itemgetter, methodcaller
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from fastrnn.engine import Cell, ExecutionPlan, Options, checks, memory
from fastrnn.torch.tensors import NO_FORMAT, TensorFormat, Transform, get_format, make_viewer, view_tensor
from fastrnn.torch.weights import WeightViews

MAX_GRADIENT_LAYOUTS = 8

Tensors = Sequence[Tensor | None]
Results = tuple[Any, Any, Any]  # a sequence, h and c


class Layout(NamedTuple):
    """Views between a caller's sequence and the engine's (N, T, width). They work on arrays and on tensors."""

    to_engine: Transform
    from_engine: Transform
    is_batched: bool = True  # the sequences and the states have a batch axis
    is_step: bool = False  # the sequences have no time axis, and the states no slot axis


IDENTITY, _FIRST_SLOT, _ADD_BATCH_AXIS = itemgetter(...), itemgetter(0), itemgetter((..., None, slice(None)))
TIME_FIRST = Layout(methodcaller("swapaxes", 0, 1), methodcaller("swapaxes", 0, 1))
BATCH_FIRST = Layout(IDENTITY, IDENTITY)
PACKED = Layout(itemgetter(None), itemgetter(0))
ONE_STEP = Layout(itemgetter((slice(None), None)), itemgetter((slice(None), 0)), is_step=True)
UNBATCHED = Layout(itemgetter(None), itemgetter(0), is_batched=False)
UNBATCHED_STEP = Layout(itemgetter((None, None)), itemgetter((0, 0)), is_batched=False, is_step=True)


class CallConfig(NamedTuple):
    """Everything about a call but its tensors, which are x, h0, c0 and then the weights in PyTorch's flat order."""

    cell: Cell
    layout: Layout
    slot_count: int  # layers times directions
    direction_count: int
    options: Options


class PreparedCall:
    """It runs on the memory that `weights` views, and on inputs with the shapes, strides and dtype of `inputs`.

    `copied` says which of x, h0 and c0 go through `copy_inputs` first.
    """

    def __init__(self, config: CallConfig, weights: WeightViews, inputs: Tensors, copied: Sequence[bool] = ()) -> None:
        self.config, self.weights = config, weights
        layout, x = config.layout, inputs[0]
        assert x is not None
        if config.slot_count == 1 and not layout.is_step:  # the engine's states then have no slot axis
            to_engine_state: Transform = _FIRST_SLOT if layout.is_batched else IDENTITY
        else:
            to_engine_state = IDENTITY if layout.is_batched else _ADD_BATCH_AXIS
        self._transforms = layout.to_engine, to_engine_state, to_engine_state
        views = [
            None if t is None else transform(view_tensor(t))
            for t, transform in zip(inputs, self._transforms, strict=True)
        ]
        self.plan = plan = self._make_plan(views)

        def get_sequence_format(width: int) -> TensorFormat:
            # PyTorch's sequences are time-first in memory even with batch_first, and `view` depends on that.
            return get_format((*x.shape[:-1], width), x.dtype, layout.to_engine, layout is BATCH_FIRST)

        def get_state_format(shape: tuple[int, ...]) -> TensorFormat:
            sizes = compress((config.slot_count, *shape[-2:]), (not layout.is_step, layout.is_batched, True))
            return get_format(tuple(sizes), x.dtype, to_engine_state, False)

        c_format = get_state_format(plan.c_shape) if plan.has_c else NO_FORMAT
        formats = get_sequence_format(x.shape[-1]), get_state_format(plan.h_shape), c_format
        self._allocate_x, self._allocate_h, self._allocate_c = [tensor_format.allocate for tensor_format in formats]
        self._allocate_y = (NO_FORMAT if config.options.last_only else get_sequence_format(plan.y_shape[2])).allocate
        self._result_shapes = plan.y_shape, plan.h_shape, plan.c_shape
        self._gradient_viewers: dict[Any, Any] = {}

        self._viewers: list[Any] = [None if view is None else make_viewer(view) for view in views]
        self._copiers = [(index, formats[index].allocate) for index in compress(range(3), copied)]
        for index, _ in self._copiers:
            self._viewers[index] = formats[index].view
        self._copy_bytes = sum([view.nbytes for view in compress(views, copied) if view is not None])

    def _make_plan(self, views: Sequence[Any]) -> ExecutionPlan:
        try:
            plan = ExecutionPlan(self.config.cell, self.weights.grouped, views[0], self.config.options)
            checks.validate_state("h", views[1], plan.h_shape, plan.dtype)
            checks.validate_state("c", views[2], plan.c_shape, plan.dtype)
        except ValueError as error:
            raise RuntimeError(f"the module's weights and the call's arguments are incompatible: {error}") from None
        return plan

    def copy_inputs(self, *inputs: Any) -> list[Any]:
        """Return x, h0 and c0, with each `copied` one replaced by a copy that autograd tracks."""
        if self._copy_bytes >= memory.MIN_CHECKED_BYTES:
            memory.check_available_memory(self._copy_bytes + self.plan.forward_bytes, memory.FORWARD_ADVICE)
        results = [*inputs]
        for index, allocate in self._copiers:
            results[index] = allocate()[0].copy_(inputs[index])
        return results

    def forward(self, x: Tensor, h0: Any, c0: Any) -> tuple[Results, Any, np.ndarray]:
        """Return (y, h, c), the engine's tape, and the view of x that `backward` needs."""
        plan, (view_x, view_h0, view_c0) = self.plan, self._viewers
        if not plan.is_small:
            memory.check_available_memory(plan.forward_bytes, memory.FORWARD_ADVICE)
        (y, y_view), (h, h_view), (c, c_view) = self._allocate_y(), self._allocate_h(), self._allocate_c()
        x_view = view_x(x.data_ptr())
        initial = None if h0 is None else view_h0(h0.data_ptr()), None if c0 is None else view_c0(c0.data_ptr())
        tape = plan.executor.forward(self.weights.flat, (x_view,), initial, (y_view,), (h_view, c_view))
        return (y, h, c), tape, x_view

    def _view_gradient(self, index: int, gradient: Tensor) -> np.ndarray:
        key = index, gradient.shape, gradient.stride(), gradient.dtype
        if viewer := self._gradient_viewers.get(key):
            return viewer(gradient.data_ptr())
        view = self._transforms[index](view_tensor(gradient))
        if view.shape != self._result_shapes[index] or view.dtype != self.plan.dtype:
            raise RuntimeError(
                f"the gradient of result {index} is {view.dtype} of shape {view.shape}; "
                f"expected {self.plan.dtype} of shape {self._result_shapes[index]}"
            )
        if len(self._gradient_viewers) < MAX_GRADIENT_LAYOUTS:
            self._gradient_viewers[key] = make_viewer(view)
        return view

    def backward(
        self, weights: WeightViews, tape: Any, x_view: np.ndarray, doutputs: Tensors, needed: tuple[bool, ...]
    ) -> Tensors:
        """Return the gradients of x, h0, c0 and the weights, where they are `needed`.

        `weights` is `self.weights`, or views of the same weights at new addresses.
        """
        (dy, dh, dc), (need_dx, need_dh0, need_dc0) = doutputs, needed[:3]
        if not (plan := self.plan).is_small:
            memory.check_available_memory(plan.count_backward_bytes(need_dx), memory.BACKWARD_ADVICE)
        dx = dx_view = dh0 = dh0_view = dc0 = dc0_view = None
        if need_dx:
            dx, dx_view = self._allocate_x()
        if need_dh0 or need_dc0:
            (dh0, dh0_view), (dc0, dc0_view) = self._allocate_h(), self._allocate_c()
        gradient_views, dweights = self.weights.allocate_gradients(needed[3:])
        dys = (None if dy is None else self._view_gradient(0, dy),)
        dfinal = None if dh is None else self._view_gradient(1, dh), None if dc is None else self._view_gradient(2, dc)
        plan.executor.backward(
            tape, weights.flat, (x_view,), dys, dfinal, (dx_view,), (dh0_view, dc0_view), gradient_views, False
        )
        return dx, dh0 if need_dh0 else None, dc0 if need_dc0 else None, *dweights
