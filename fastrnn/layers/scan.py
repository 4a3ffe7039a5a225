"""A step function as a time layer."""

import copy
from typing import Any

import numpy as np

from fastrnn.engine import Owner, checks
from fastrnn.engine.observers import observers
from fastrnn.engine.stream import BoundStep, run_first_step, validate_forward_direction
from fastrnn.layers import common
from fastrnn.numpy import trees
from fastrnn.numpy.arguments import ScanArguments, ScanOptions
from fastrnn.numpy.compiled_loop import CompiledScan
from fastrnn.numpy.primitives import check_exact_conversion
from fastrnn.numpy.scan import run_scan
from fastrnn.numpy.tracing import Step


def _flatten_inputs(name: str, value: Any) -> tuple[list[np.ndarray], trees.Structure]:
    """A list is one nested array here, as for the other layers."""
    leaves, structure = trees.flatten(checks.as_real_array(name, value) if isinstance(value, list) else value)
    return [checks.as_real_array(name, leaf) for leaf in leaves], structure


class _StepWithResets:
    """Takes (x, flags) for x, and first sets the carry of the flagged rows to `initial_rows`."""

    def __init__(self, step: Step, initial_rows: list[np.ndarray]) -> None:
        self.__wrapped__, self.__name__ = step, getattr(step, "__name__", type(step).__name__)
        self._step, self._initial_rows = step, initial_rows

    def __call__(self, params: Any, carry: Any, inputs: tuple[Any, Any]) -> Any:
        (x, flags), (states, structure) = inputs, trees.flatten(carry)
        states = [
            np.where(flags, row.reshape(1, -1), state.reshape(state.shape[0], row.size)).reshape(state.shape)
            for row, state in zip(self._initial_rows, states, strict=True)
        ]
        return self._step(params, trees.unflatten(structure, states), x)


class TimeScan:
    """xs (N, T, ...) -> the step's y at each step (N, T, ...), with a backward pass that fastrnn derives.

    `step(params, carry, x)` returns (carry, y), as for `fastrnn.scan`, and gets `params` in the structure given here.
    `initial_state` is the carry of one row, without a batch axis. `options` are `reverse`, `last_only`, `bfloat16` and
    `threads`. The layer computes in the widest float type of its parameters.

    `params` is the flat list of the caller's own arrays, which are read on every call, and `backward` overwrites the
    arrays in `grads`. After `forward`, `state` holds the last carry; after `backward`, `dstate` holds the gradient of
    the first.

    >>> layer = TimeScan(lambda w, h, x: (h + x @ w,) * 2, np.ones((1, 1)), np.zeros(1))
    >>> layer.forward([[[1.0], [2.0], [4.0]]]).ravel()
    array([1., 3., 7.])
    >>> layer.backward(np.ones((1, 3, 1))).ravel(), layer.grads
    (array([3., 2., 1.]), [array([[11.]])])
    """

    def __init__(self, step: Step, params: Any, initial_state: Any, stateful: bool = False, **options: Any) -> None:
        if unknown := options.keys() - {"reverse", "last_only", "bfloat16", "threads"}:
            raise TypeError(f"got the options {sorted(unknown)}; expected reverse, last_only, bfloat16 or threads")
        self.params, self._structure = trees.flatten(params)
        dtypes = [checks.get_float_dtype(f"params[{index}]", param) for index, param in enumerate(self.params)]
        self.grads = [np.zeros(param.shape, dtype) for param, dtype in zip(self.params, dtypes, strict=True)]
        self.step, self.initial_state, self.stateful = step, initial_state, stateful
        self._options, self._owner = ScanOptions(batch_first=True, **options), Owner(type(self).__name__)
        self.state: Any = None
        self.dstate: Any = None
        self._pass: CompiledScan | None = None
        self._has_reset_input = False

    def __getstate__(self) -> dict[str, Any]:
        """A pass holds addresses in this process."""
        return self.__dict__ | {"_pass": None}

    def _prepare_call(self, xs: Any, lengths: Any, resets: Any, mask: Any) -> tuple[Step, ScanArguments]:
        dtype = checks.FLOAT_TYPES[max([4] + [param.itemsize for param in self.params]) > 4]
        inputs, x_structure = _flatten_inputs("xs", xs)
        inputs = [x if x.dtype is dtype or x.dtype.kind != "f" else x.astype(dtype) for x in inputs]
        if not inputs or inputs[0].ndim < 2:
            raise ValueError(f"xs has the shapes {[x.shape for x in inputs]}; expected (N, T, ...)")
        rows, state_structure = trees.flatten(self.initial_state)
        rows = [np.asarray(checks.as_real_array("state", row), dtype) for row in rows]
        carry: list[Any] = [row[None].repeat(len(inputs[0]), 0) for row in rows]
        if self.stateful and self.state is not None:
            pairs = zip(trees.flatten_like("state", self.state, state_structure), carry, strict=True)
            carry = [np.asarray(checks.validate_shape("state", state, like.shape), dtype) for state, like in pairs]
        step, options, structures = self.step, self._options, (self._structure, state_structure, x_structure)
        if lengths is not None or mask is not None:
            options = options._replace(lengths=lengths, mask=mask)
        if resets is not None:  # the keyword of `scan` would zero the carry
            arguments = ScanArguments(self.params, carry, inputs, options._replace(resets=resets), structures)
            flags: Any = arguments.find_cleared_steps()
            inputs, x_structure = trees.flatten((trees.unflatten(x_structure, inputs), flags.T[..., None].astype(bool)))
            step, structures = _StepWithResets(step, rows), (*structures[:2], x_structure)
        return step, ScanArguments(self.params, carry, inputs, options, structures)

    def forward(self, xs: Any, lengths: Any = None, resets: Any = None, mask: Any = None) -> Any:
        """`xs` is an array, or a tuple or dict of them.

        `lengths`, `resets` and `mask` are as for `TimeLSTM`, except that a reset restores `initial_state`.
        """
        step, arguments = self._prepare_call(xs, lengths, resets, mask)
        compiled = CompiledScan(step, arguments, True, self._owner)
        self.state, ys = compiled.forward(arguments)
        self._pass, self._has_reset_input = compiled, resets is not None
        return ys

    def infer(self, xs: Any, lengths: Any = None, resets: Any = None, mask: Any = None) -> Any:
        """As `forward`, but keep nothing for `backward`, which still refers to the last `forward`."""
        self.state, ys = run_scan(*self._prepare_call(xs, lengths, resets, mask), owner=self._owner)
        return ys

    def backward(self, dys: Any, dstate: Any = None, *, need_dx: bool = True) -> Any:
        """From the gradient of the outputs, and optionally of the last state, fill `grads` and return that of xs."""
        if self._pass is None:
            raise RuntimeError(common.NO_FORWARD)
        dtype, shapes, targets = self._pass.signature.dtype, self._pass.signature.params, []
        for gradient, shape in zip(self.grads, shapes, strict=True):
            # The kernel trusts its targets, so any other array is filled by an assignment.
            is_valid = type(gradient) is np.ndarray and gradient.dtype is dtype and gradient.shape == shape
            targets.append(gradient if is_valid and gradient.flags.writeable else np.empty(shape or (), dtype))
        _, self.dstate, dxs = self._pass.backward(dstate, dys, need_dx=need_dx, out=targets)
        for gradient, target in zip(self.grads, targets, strict=True):
            if gradient is not target:
                gradient[...] = target
        return dxs[0] if self._has_reset_input else dxs

    def frozen(self) -> "ScanStream":
        """A snapshot of `params`, and of a stateful layer's state, for fast inference one step at a time."""
        validate_forward_direction(self._options.reverse)
        layer = copy.copy(self)
        layer.params, layer.initial_state = copy.deepcopy((self.params, self.initial_state))
        layer.grads, layer.stateful, layer._options = [], True, self._options._replace(last_only=False)
        return ScanStream(layer, self.state if self.stateful else None)

    def set_state(self, state: Any) -> None:
        self.state = state

    def reset_state(self) -> None:
        self.state = None


class ScanStream:
    """A `TimeScan`'s parameters as they were, and a state that carries over from call to call. Use one per thread.

    `step` traces the layer's step function when it first gets a state or an input shape, and not on later calls. It
    raises `fastrnn.UnsupportedStepError` if that cannot be compiled.
    """

    def __init__(self, layer: TimeScan, state: Any) -> None:
        self._layer = layer
        self.set_state(state)

    def __reduce__(self) -> tuple[Any, ...]:
        """A bound step holds addresses in this process, and arrays that a copy must not share."""
        return type(self), (copy.copy(self._layer), self.state)

    @property
    def state(self) -> Any:
        """A copy of the carry, or None before the first step."""
        return copy.deepcopy(self._layer.state)

    def set_state(self, state: Any) -> None:
        """Continue from a copy of `state`, or from the layer's `initial_state` if it is None."""
        self._layer.state, self._input_facts = copy.deepcopy(state), None

    def reset_state(self) -> None:
        """Start again from the layer's `initial_state`, with any batch size."""
        self.set_state(None)

    def infer(self, xs: Any) -> Any:
        """Advance by a sequence (N, T, ...), and return y at each step."""
        ys, self._input_facts = self._layer.infer(xs), None
        return ys

    def step(self, x: Any) -> Any:
        """Advance by one input (N, ...), and return y."""
        inputs, structure = _flatten_inputs("x", x)
        facts: Any = structure, [(array.shape, array.dtype) for array in inputs]
        if facts != self._input_facts or observers:
            self._bind_step(inputs, structure)
            self._input_facts = facts
        else:
            for index, array in enumerate(inputs):
                check_exact_conversion(array, self._inputs[index].dtype)
                self._inputs[index][...] = array
            self._bound.run()
        return trees.unflatten(self._y_structure, map(np.ndarray.copy, self._outputs))

    def _bind_step(self, inputs: list[np.ndarray], structure: trees.Structure) -> None:
        """Take a step. From then on, the layer's state consists of views that the kernel updates."""
        if not inputs or 0 in [x.ndim for x in inputs]:
            raise ValueError(f"x has the shapes {[x.shape for x in inputs]}; expected (N, ...)")
        layer = self._layer
        step, arguments = layer._prepare_call(
            trees.unflatten(structure, [x[:, None] for x in inputs]), None, None, None
        )
        compiled = CompiledScan(step, arguments, False, layer._owner)
        plan, (xs, initial) = compiled.plan, compiled.convert_inputs(arguments)
        self._bound: BoundStep = run_first_step(
            plan.step, arguments.dtype, plan.N, plan.options, compiled.weights, tuple([x[:, 0] for x in xs]), initial
        )
        self._inputs, self._outputs, states = (
            [array.reshape(shape) for array, shape in zip(arrays, shapes, strict=False)]
            for arrays, shapes in (
                (self._bound.xs, [x.shape for x in inputs]),
                (self._bound.ys, compiled.traced.output_shapes),
                (self._bound.state, compiled.signature.carry),
            )
        )
        layer.state, self._y_structure = trees.unflatten(arguments.structures[1], states), compiled.y_structure
