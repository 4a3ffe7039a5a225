"""The six optimisers. Each is a `kernels.training.update.Rule` for its current settings."""

import math
import operator
from typing import Any

import numpy as np

from fastrnn.kernels.training.update import ADAM, ADAPTIVE, DESCENT, MOMENTUM
from fastrnn.optimizers.aliasing import SequentialUpdatePlan, has_aliased_params
from fastrnn.optimizers.update_plan import Arrays, UpdatePlan, validate_arrays


def _validate_decay_rate(name: str, value: float) -> float:
    if not 0 <= value < 1:
        raise ValueError(f"{name} is {value}; expected at least 0 and less than 1")
    return value


class Optimizer:
    """State starts at zero and is matched to parameters by position. `lr` may be changed between updates."""

    _moment_count = 1  # state arrays per parameter
    _plan: UpdatePlan | None = None

    def __init__(self, lr: float = 0.01) -> None:
        if not 0 <= lr < math.inf:
            raise ValueError(f"lr is {lr}; expected a finite number, 0 or more")
        self.lr = lr
        self.iter = 0
        self._state: list[list[np.ndarray]] = []

    def __getstate__(self) -> dict[str, Any]:
        """Omit the plan, whose addresses are valid only in this process."""
        return self.__dict__ | {"_plan": None}

    def _make_rule(self, step: int) -> tuple[float, ...]:
        raise NotImplementedError

    def update(self, params: Arrays, grads: Arrays) -> None:
        """Change every array of `params` in place, or none of them, even on Ctrl-C.

        Raises FloatingPointError, and changes nothing, if a parameter or its state would become NaN or infinite.
        """
        plan = self._plan
        if plan is None or not plan.is_valid_for(params, grads):
            self._plan = None  # a new plan may replace the state arrays
            validate_arrays(params, grads, self._state)
            state = self._state or [[np.zeros_like(param) for param in params] for _ in range(self._moment_count)]
            plan_type = SequentialUpdatePlan if has_aliased_params(params, grads) else UpdatePlan
            self._plan = plan = plan_type(params, grads, state)
            self._state = state
        step = self.iter + 1
        calls = map(operator.call, plan.dry_run_update(self._make_rule(step), step))
        # Python checks for signals only after a call or backward jump in bytecode, and `list` executes no bytecode.
        self.iter = step
        list(calls)


class SGD(Optimizer):
    """p -= lr g.

    >>> params = [np.array([1.0, 2.0])]
    >>> SGD(lr=0.5).update(params, [np.array([2.0, 2.0])])
    >>> params
    [array([0., 1.])]
    """

    _moment_count = 0

    def _make_rule(self, step: int) -> tuple[float, ...]:
        return DESCENT, self.lr, 0.0, 0.0, 0.0


class Momentum(Optimizer):
    """v = momentum v - lr g; p += v."""

    def __init__(self, lr: float = 0.01, momentum: float = 0.9) -> None:
        super().__init__(lr)
        self.momentum = momentum

    def _make_rule(self, step: int) -> tuple[float, ...]:
        return MOMENTUM, self.lr, self.momentum, 1.0, 0.0


class Nesterov(Momentum):
    """v = momentum v - lr g; p += momentum^2 v - (1 + momentum) lr g, with the new v."""

    def _make_rule(self, step: int) -> tuple[float, ...]:
        return MOMENTUM, self.lr, self.momentum, self.momentum**2, (1 + self.momentum) * self.lr


class AdaGrad(Optimizer):
    """h += g^2; p -= lr g / (sqrt(h) + 1e-7)."""

    def _make_rule(self, step: int) -> tuple[float, ...]:
        return ADAPTIVE, self.lr, 1.0, 1.0, 0.0


class RMSprop(Optimizer):
    """h = decay_rate h + (1 - decay_rate) g^2; p -= lr g / (sqrt(h) + 1e-7)."""

    def __init__(self, lr: float = 0.01, decay_rate: float = 0.99) -> None:
        super().__init__(lr)
        self.decay_rate = _validate_decay_rate("decay_rate", decay_rate)

    def _make_rule(self, step: int) -> tuple[float, ...]:
        return ADAPTIVE, self.lr, self.decay_rate, 1 - self.decay_rate, 0.0


class Adam(Optimizer):
    """p -= lr sqrt(1 - beta2^k) / (1 - beta1^k) m / (sqrt(v) + 1e-7) in step k, with m and v the means of g and g^2.

    With `weight_decay` it is AdamW: p first shrinks by the factor 1 - lr weight_decay.
    """

    _moment_count = 2

    def __init__(self, lr: float = 0.001, beta1: float = 0.9, beta2: float = 0.999, weight_decay: float = 0) -> None:
        super().__init__(lr)
        self.beta1, self.beta2 = _validate_decay_rate("beta1", beta1), _validate_decay_rate("beta2", beta2)
        self.weight_decay = weight_decay

    def _make_rule(self, step: int) -> tuple[float, ...]:
        rate = self.lr * math.sqrt(1 - self.beta2**step) / (1 - self.beta1**step)
        return ADAM, rate, 1 - self.beta1, 1 - self.beta2, 1 - self.lr * self.weight_decay
