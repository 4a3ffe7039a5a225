"""Predicting second derivatives, for which a forward pass on the engine is redundant: PyTorch recomputes it."""

# Passes that go to PyTorch for each that probes on the engine. A probe takes up to 1.35 times PyTorch's time.
PASSES_PER_PROBE = 32


class SecondDerivativeHistory:
    """Counts one module's passes in windows. A window ends at the first call that follows a second derivative."""

    def __init__(self) -> None:
        self.pass_count = 0  # recorded on the engine in this window
        self.second_derivative_count = 0  # of those passes
        self.fallback_count = 0  # passes that are still to go to PyTorch
        self._was_dominated = False  # the previous window, by second derivatives

    def consume_fallback(self) -> bool:
        """Return whether the next pass should go to PyTorch."""
        if self.second_derivative_count:
            # Below about half, the engine's gain on the other passes outweighs the loss.
            is_dominated = 2 * self.second_derivative_count >= self.pass_count
            if is_dominated and self._was_dominated:
                self.fallback_count = PASSES_PER_PROBE * self.pass_count
            self._was_dominated = is_dominated
            self.pass_count = self.second_derivative_count = 0
        if self.fallback_count <= 0:
            return False
        self.fallback_count -= 1
        return True
