"""The tensor that a step receives while it is traced. Each PyTorch function is written in the NumPy tracer's terms."""

import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from fastrnn.cells import TORCH_CELLS
from fastrnn.engine.description import CellWeights, Weights
from fastrnn.numpy import primitives
from fastrnn.numpy.purity import MAX_COPIED_BYTES, StateSnapshot
from fastrnn.numpy.tracer import Tracer
from fastrnn.numpy.tracing import NumpyTrace
from fastrnn.torch import compat, routing
from fastrnn.torch.scan_guards import TensorGuardBuilder
from fastrnn.torch.tensors import view_tensor

TORCH_DTYPES = {np.dtype(np.float32): torch.float32, np.dtype(np.float64): torch.float64, np.dtype(bool): torch.bool}


def read_tensor(tensor: Tensor) -> np.ndarray:
    """A view of a float tensor, or a copy of any other."""
    return view_tensor(tensor) if tensor.is_floating_point() else tensor.clone().numpy()


def _apply_unary(op: str, a: Any) -> Any:
    return primitives.apply_elementwise(a, op)


_sigmoid, _softplus, _relu = (partial(_apply_unary, op) for op in ("sigmoid", "softplus", "relu"))


def _apply_linear(input: Any, weight: Any, bias: Any = None) -> Any:
    return input @ weight.T if bias is None else input @ weight.T + bias


def _split_by_sizes(a: Any, sizes: int | Sequence[int], dim: int = 0) -> tuple[Any, ...]:
    stops = range(sizes, a.shape[dim], sizes) if isinstance(sizes, int) else np.cumsum(sizes)[:-1]
    if not isinstance(sizes, int) and sum(sizes) != a.shape[dim]:
        raise RuntimeError(f"the sizes {sizes} do not add up to {a.shape[dim]}")
    return tuple(np.split(a, list(stops), dim))


def _chunk(a: Any, chunks: int, dim: int = 0) -> tuple[Any, ...]:
    return _split_by_sizes(a, -(-a.shape[dim] // chunks), dim)


def _define_reduction(method: Callable[..., Any]) -> Callable[..., Any]:
    def reduce(a: Any, dim: Any = None, keepdim: bool = False, *, axis: Any = None, keepdims: bool = False) -> Any:
        return method(a, axis if dim is None else dim, keepdims=keepdim or keepdims)

    return reduce


def _compute_variance(
    a: Any, dim: Any = None, unbiased: bool = True, keepdim: bool = False, *, correction: Any = None
) -> Any:
    return Tracer.var(a, dim, ddof=int(unbiased) if correction is None else correction, keepdims=keepdim)


def _normalize(is_centered: bool, a: Any, shape: Sequence[int], weight: Any, bias: Any, eps: float) -> Any:
    axes = tuple(range(a.ndim - len(shape), a.ndim))
    if tuple(shape) != a.shape[axes[0] :]:
        raise RuntimeError(f"normalized_shape is {shape}; expected the last axes of {a.shape}")
    a = a - Tracer.mean(a, axes, keepdims=True) if is_centered else a
    a = a * (1 / np.sqrt(Tracer.mean(a * a, axes, keepdims=True) + eps))
    a = a if weight is None else a * weight
    return a if bias is None else a + bias


def _shift_by_maximum(a: Any, dim: int) -> Any:
    return a - Tracer.max(a, operator.index(dim), keepdims=True)


def _softmax(a: Any, dim: int, _stacklevel: int = 3, dtype: None = None) -> Any:
    exponentials = np.exp(_shift_by_maximum(a.to(dtype or a.dtype), dim))
    return exponentials / Tracer.sum(exponentials, dim, keepdims=True)


def _apply_softplus(a: Any, beta: float = 1, threshold: float = 20) -> Any:
    return np.where(a * beta > threshold, a, _softplus(a * beta) / beta)


def _apply_dropout(a: Any, p: float = 0.5, training: bool = True, inplace: bool = False) -> Any:
    if training and p:
        raise a.trace.reject("it draws random numbers for dropout")
    return a


def _convert(a: Any, dtype: Any) -> Any:
    dtype = dtype if isinstance(dtype, torch.dtype | torch.device) else getattr(dtype, "dtype", dtype)
    if dtype in (torch.device("cpu"), "cpu", a.dtype):
        return a
    if dtype not in (torch.bool, TORCH_DTYPES[a.trace.dtype]):
        raise a.trace.reject(f"it converts {a.dtype} to {dtype}")
    return a != 0 if dtype is torch.bool else primitives.convert_to_float(a)


def _define_activation(function: Callable[..., Any], parameter_count: int = 0) -> Callable[..., Any]:
    """For a function of torch.nn.functional whose last parameter is `inplace`."""

    def activate(a: Any, *arguments: Any, inplace: bool = False, **keywords: Any) -> Any:
        result = function(a, *arguments[:parameter_count], **keywords)
        return a.replace_in_place(result) if inplace or any(arguments[parameter_count:]) else result

    return activate


def _step_cell(mode: str, x: Any, hx: Any, w_ih: Any, w_hh: Any, b_ih: Any = None, b_hh: Any = None) -> Any:
    cell = TORCH_CELLS[mode]
    state = cell.step(
        CellWeights(Weights(w_ih.T, w_hh.T, b_ih, b_hh), cell.gates), tuple(hx) if cell.has_c else (hx,), x
    )
    return state if cell.has_c else state[0]


_SAME_IN_NUMPY = (
    *("abs", "exp", "expm1", "log", "log1p", "sqrt", "square", "reciprocal", "sign", "tanh", "logaddexp", "isnan"),
    *("logical_and", "logical_or", "logical_not", "zeros_like", "ones_like", "full_like"),
)
_COMPARISONS = ("lt", "le", "gt", "ge", "eq", "ne")
_ARITHMETIC = {"add": "add", "sub": "sub", "mul": "mul", "div": "truediv", "pow": "pow", "matmul": "matmul"}

# By the name of the function or method. Tensors among the arguments arrive as tracers.
FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name: getattr(np, name) for name in _SAME_IN_NUMPY},
    **{name: getattr(operator, name) for name in (*_COMPARISONS, "neg")},
    **{name: getattr(operator, python_name) for name, python_name in _ARITHMETIC.items()},
    "mm": operator.matmul,
    "t": primitives.transpose,
    "maximum": lambda a, b: primitives.apply_elementwise(a, "maximum", b),
    "minimum": lambda a, b: primitives.apply_elementwise(a, "minimum", b),
    "rsqrt": lambda a: 1 / np.sqrt(a),
    "lerp": lambda start, end, weight: start + weight * (end - start),
    "addcmul": lambda a, first, second, *, value=1: a + value * first * second,
    "addmm": lambda a, first, second: a + first @ second,
    "where": np.where,
    "clamp": Tracer.clip,
    "clip": Tracer.clip,
    "sigmoid": _sigmoid,
    "log_sigmoid": lambda a: -_softplus(-a),
    "softplus": _apply_softplus,
    "softmax": _softmax,
    "relu": _define_activation(_relu),
    "silu": _define_activation(lambda a: a * _sigmoid(a)),
    "leaky_relu": _define_activation(lambda a, negative_slope=0.01: np.where(a > 0, a, a * negative_slope), 1),
    "elu": _define_activation(lambda a, alpha=1.0: np.where(a > 0, a, alpha * np.expm1(Tracer.clip(a, None, 0))), 1),
    "dropout": _apply_dropout,
    "linear": _apply_linear,
    "layer_norm": lambda a, shape, weight=None, bias=None, eps=1e-5: _normalize(True, a, shape, weight, bias, eps),
    "rms_norm": lambda a, shape, weight=None, eps=None: _normalize(
        False, a, shape, weight, None, float(np.finfo(a.trace.dtype).eps) if eps is None else eps
    ),
    **{f"{mode.lower()}_cell": partial(_step_cell, mode) for mode in TORCH_CELLS},
    "sum": _define_reduction(Tracer.sum),
    "mean": _define_reduction(Tracer.mean),
    "amax": _define_reduction(Tracer.max),
    "amin": _define_reduction(Tracer.min),
    "var": _compute_variance,
    "std": lambda *arguments, **keywords: _apply_unary("norm_sqrt", _compute_variance(*arguments, **keywords)),
    "cat": lambda tensors, dim=0: np.concatenate(tensors, dim),
    "concat": lambda tensors, dim=0: np.concatenate(tensors, dim),
    "stack": lambda tensors, dim=0: np.stack(tensors, dim),
    "chunk": _chunk,
    "split": _split_by_sizes,
    "unbind": lambda a, dim=0: tuple(Tracer.squeeze(part, dim) for part in _split_by_sizes(a, 1, dim)),
    "reshape": Tracer.reshape,
    "view": Tracer.reshape,
    "unsqueeze": lambda a, dim: np.expand_dims(a, dim),
    "squeeze": lambda a, dim=None: Tracer.squeeze(a, dim) if dim is None or a.shape[dim] == 1 else a,
    "clone": Tracer.copy,
    "contiguous": lambda a: a,
    "to": _convert,
    "type_as": _convert,
    "float": lambda a: _convert(a, torch.float32),
    "double": lambda a: _convert(a, torch.float64),
    "dim": lambda a: a.ndim,
    "size": lambda a, dim=None: torch.Size(a.shape) if dim is None else a.shape[dim],
}
_OPERATOR_NAMES = {"__and__": "logical_and", "__or__": "logical_or", "__eq__": "eq", "__ne__": "ne", "__pow__": "pow"}


def _wrap_tensors(trace: Any, value: Any) -> Any:
    if isinstance(value, tuple | list) and not isinstance(value, torch.Size):
        return [_wrap_tensors(trace, item) for item in value] if any(map(torch.is_tensor, value)) else value
    return trace.wrap(value) if isinstance(value, Tensor) else value


def _call_function(trace: Any, name: str, arguments: Sequence[Any], keywords: dict[str, Any]) -> Any:
    function = FUNCTIONS.get(name)
    if function is None:
        raise trace.reject(f"{name} is not supported")
    keywords = {key: _wrap_tensors(trace, value) for key, value in keywords.items()}
    return function(*[_wrap_tensors(trace, value) for value in arguments], **keywords)


class TensorTracer(Tracer):
    __slots__ = ()
    device, is_cuda, is_nested = torch.device("cpu"), False, False

    @classmethod
    def __torch_function__(cls, function: Any, _: Any, arguments: Sequence[Any] = (), keywords: Any = None) -> Any:
        values = [*arguments, *(keywords or {}).values()]
        values += [item for value in values if isinstance(value, tuple | list) for item in value]
        trace, name = [value.trace for value in values if isinstance(value, cls)][0], function.__name__  # noqa: RUF015
        if name == "where" and function is Tensor.where:
            arguments = arguments[1], arguments[0], *arguments[2:]
        return _call_function(trace, _OPERATOR_NAMES.get(name, name), arguments, keywords or {})

    def _get_method(self, name: str) -> Any:
        if name.startswith("__") or not callable(getattr(Tensor, name, None)):
            raise AttributeError(f"the attribute {name} is not supported")
        return lambda *arguments, **keywords: _call_function(self.trace, name, (self, *arguments), keywords)

    __getattr__ = _get_method

    @property
    def dtype(self) -> Any:
        return TORCH_DTYPES[super().dtype]

    def where(self, condition: Any, other: Any) -> Any:
        return _call_function(self.trace, "where", (condition, self, other), {})


# The NumPy methods of these names take other arguments, or mean something else.
for _name in "sum", "mean", "var", "std", "max", "min", "squeeze", "size", "transpose", "dot":
    setattr(TensorTracer, _name, property(partial(TensorTracer._get_method, name=_name)))


class ModuleSnapshot(StateSnapshot):
    """It also covers submodules, tensors, and PyTorch's random generators."""

    def __init__(self, *roots: Any) -> None:
        self._tensors: list[Tensor] = []
        super().__init__(torch.default_generator, *roots)
        for tensor in self._tensors:
            if self._may_write_arrays or (not tensor.requires_grad and tensor.nbytes <= MAX_COPIED_BYTES):
                self._watch_tensor(tensor)

    def _visit(self, value: Any) -> None:
        if isinstance(value, Tensor):
            if value.is_cpu and value.layout is torch.strided and not (value.is_nested or is_lazy(value)):
                self._tensors.append(value)
        elif isinstance(value, torch.Generator):
            get_state, set_state = (
                lambda: value.get_state().numpy(),
                lambda state: value.set_state(torch.from_numpy(state)),
            )
            self._watch_value("draws random numbers", get_state, set_state)
        elif isinstance(value, type) and issubclass(value, torch.autograd.Function):
            self.obstacle = f"refers to {value.__name__}, which has its own backward"
        else:
            if isinstance(value, nn.Module):
                self._add_names({"forward"})
                self._pending += *value.children(), *value.buffers(recurse=False), *value.parameters(recurse=False)
                if compat.has_call_hooks(value):
                    self.obstacle = f"refers to a {type(value).__name__} that has hooks"
            super()._visit(value)

    def _watch_tensor(self, tensor: Tensor) -> None:
        copy = tensor.detach().clone()
        has_changed = lambda: not (torch.equal(tensor, copy) or torch.allclose(tensor, copy, 0, 0, True))  # noqa: E731
        self._watches.append(("changes a tensor in place", has_changed, lambda: tensor.detach().copy_(copy)))


class TorchTrace(NumpyTrace):
    tracer_type: ClassVar[type] = TensorTracer
    snapshot_type, guard_builder_type, read_source = ModuleSnapshot, TensorGuardBuilder, staticmethod(read_tensor)
    is_reading = False  # the operations on tensors are the trace's own, not the step's

    def call_step(self, step: Any, params: Any, carry: Any, x: Any) -> Any:
        """It gets its weights from modules and closures."""
        return step(carry, x)

    def begin(self) -> None:
        super().begin()
        self._is_grad_enabled = torch.is_grad_enabled()

    def check_context(self) -> None:
        super().check_context()
        if torch.is_grad_enabled() != self._is_grad_enabled or torch.is_autocast_enabled("cpu"):
            raise self.reject("it changes the grad mode or the autocast state")

    def read_value(self, value: Any) -> tuple[np.ndarray, bool]:
        if not isinstance(value, Tensor):
            return super().read_value(value)
        try:
            self.is_reading = True
            return self._read_tensor(value)
        finally:
            self.is_reading = False

    def _read_tensor(self, value: Tensor) -> tuple[np.ndarray, bool]:
        expected = torch.empty(0, dtype=TORCH_DTYPES[self.dtype], device="cpu")
        if reason := routing.get_tensor_fallback_reason(
            [expected, value], None if value.is_floating_point() else value.dtype
        ):
            raise self.reject(f"it uses a tensor that the engine cannot read ({reason})")
        if value.is_complex():
            raise self.reject("it uses a complex tensor")
        return read_tensor(value), value.requires_grad and self._is_grad_enabled
