"""The gradient norms and the saturation of one direction of one layer."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

REACH_FRACTION = 0.99


class Saturation(NamedTuple):
    """The fractions of a gate's values at the low and the high end of its range."""

    low: float
    high: float


@dataclass(frozen=True, eq=False)
class LayerReach:
    """One direction of one layer. `norms[k]` is the rows' mean norm of the state's gradient, k steps from the end."""

    name: str
    norms: np.ndarray
    saturation: dict[str, Saturation]

    def steps_holding(self, share: float) -> int | None:
        """The fewest last steps whose norms add up to this share of the sum, or None if that is not finite."""
        if not 0 < share <= 1:
            raise ValueError(f"share is {share}; expected more than 0 and at most 1")
        if not np.isfinite(self.norms).all():
            return None
        if not self.norms.any():
            return 0
        totals = np.cumsum(self.norms / self.norms.max())
        return int(np.searchsorted(totals, share * totals[-1])) + 1

    @property
    def steps(self) -> int | None:
        return self.steps_holding(REACH_FRACTION)

    @property
    def reaches_start(self) -> bool:
        """Whether the gradient is still significant at the first step, so that `steps` is only a lower bound."""
        # The second test detects a small, constant tail after a large last norm, as an LSTM's cell state has.
        return bool(
            self.norms[-1] > (1 - REACH_FRACTION) * self.norms.max() or (self.steps or 0) > 0.9 * len(self.norms)
        )

    @property
    def summary(self) -> str:
        if (steps := self.steps) is None:
            distance = np.isfinite(self.norms).argmin()
            return f"the gradient is not finite {distance:,} steps back: it explodes, or an input is not finite"
        if not steps:
            return "no gradient: its norm is zero at every step"
        summary = f"{REACH_FRACTION:.0%} of the gradient lies in the last {steps:,} of {len(self.norms):,} steps"
        return summary + ("; it has not decayed by the first step, so try longer data" if self.reaches_start else "")
