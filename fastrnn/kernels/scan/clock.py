"""Phase timers. A clock is a row of tick counts, one per phase, followed by the tick of the last reading."""

from fastrnn.codegen.jit import inline_function
from fastrnn.codegen.record import read_tick_counter
from fastrnn.codegen.values import Integers

PHASES = ("packing", "input product", "recurrence", "backward", "weight gradients")
PACKING, INPUT_PRODUCT, RECURRENCE, BACKWARD, WEIGHT_GRADIENTS, LAST_READING = range(len(PHASES) + 1)


@inline_function
def record_phase_time(clock: Integers, phase: int) -> None:
    """Charge the time since the last reading to `phase`. The first reading only starts the clock."""
    if clock.is_present:
        now = read_tick_counter()
        if clock[LAST_READING]:
            clock[phase] += now - clock[LAST_READING]
        clock[LAST_READING] = now
