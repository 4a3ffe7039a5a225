"""Time several implementations of one workload: check each result, then sample them in interleaved rounds."""

import math
import statistics
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from typing import Any

import joblib

MAX_THREAD_COUNT = joblib.cpu_count()
MIN_ROUNDS = 3
SAMPLE_SECONDS = 0.02  # Short calls are repeated for this long, and their mean is one sample.
LONG_CALL_SECONDS = 0.05  # One sample of a call this long is enough to eliminate it.
ELIMINATION_RATIO = 1.5  # A peer whose best time is this many times the leading peer's median is not sampled further.

ThreadLimit = Callable[[int], AbstractContextManager[Any]]


@dataclass(frozen=True)
class Implementation:
    """`call` is timed. `check` raises if its first result is wrong. Both run inside `limit_threads(threads)`.

    Implementations that share a name are settings of one library, and the fastest of them is reported.
    """

    name: str
    call: Callable[[], Any]
    check: Callable[[Any], None]
    limit_threads: ThreadLimit = nullcontext
    threads: int = MAX_THREAD_COUNT
    max_sampled_seconds: float = math.inf  # Sampling stops when the samples sum to this, even before MIN_ROUNDS.


def list_thread_counts() -> list[int]:
    return sorted({1, MAX_THREAD_COUNT})


def vary_thread_count(implementation: Implementation) -> list[Implementation]:
    return [replace(implementation, threads=count) for count in list_thread_counts()]


@dataclass
class Timing:
    """One implementation's seconds per call, a sample for each round that included it."""

    name: str
    threads: int
    is_fastrnn: bool
    first_call: float
    samples: list[float] = field(default_factory=list)

    @property
    def median(self) -> float:
        return statistics.median(self.samples)

    @property
    def relative_iqr(self) -> float:
        """The interquartile range divided by the median."""
        if len(self.samples) < 2:
            return 0.0
        low, _, high = statistics.quantiles(self.samples, method="inclusive")
        return (high - low) / self.median


def wait_until_idle() -> None:
    """Sleep until no worker thread of this process spins: about 10 ms for OpenMP and 100 ms for OpenBLAS."""
    window = 0.012  # Longer than a scheduler tick, at which other threads' CPU time is counted.
    deadline = time.perf_counter() + 1  # With OMP_WAIT_POLICY=active, workers spin indefinitely.
    while time.perf_counter() < deadline:
        used = time.process_time()
        time.sleep(window)
        if time.process_time() - used < 0.1 * window:
            return


def run_rounds(subjects: Sequence[Implementation], peers: Sequence[Implementation], seconds: float) -> list[Timing]:
    """Check each implementation, then run interleaved rounds: MIN_ROUNDS, and more until `seconds` have passed."""
    entries = [(subject, _check_and_warm_up(subject, is_fastrnn=True)) for subject in subjects]
    entries += [(peer, _check_and_warm_up(peer, is_fastrnn=False)) for peer in peers]
    timings = [timing for _, timing in entries]
    deadline = time.perf_counter() + seconds
    while True:
        is_past_deadline = time.perf_counter() > deadline
        pending = [
            (implementation, timing)
            for implementation, timing in entries
            if not _is_eliminated(timing, timings)
            and (len(timing.samples) < MIN_ROUNDS or not is_past_deadline)
            and sum(timing.samples) < implementation.max_sampled_seconds
        ]
        if not pending:
            return timings
        for implementation, timing in pending:
            with implementation.limit_threads(implementation.threads):
                wait_until_idle()
                measure_seconds(implementation.call)  # Refills the caches and wakes the workers.
                timing.samples.append(measure_seconds(implementation.call))


def _check_and_warm_up(implementation: Implementation, is_fastrnn: bool) -> Timing:
    with implementation.limit_threads(implementation.threads):
        wait_until_idle()
        start = time.perf_counter()
        result = implementation.call()
        timing = Timing(implementation.name, implementation.threads, is_fastrnn, first_call=time.perf_counter() - start)
        implementation.check(result)
        del result
        # The checked call is sufficient warm-up for a long call, so its trial counts as a sample.
        if (trial := measure_seconds(implementation.call)) > LONG_CALL_SECONDS:
            timing.samples.append(trial)
    return timing


def measure_seconds(call: Callable[[], Any]) -> float:
    """The mean duration of `call`, repeated for TURN_SECONDS."""
    calls, elapsed, start = 0, 0.0, time.perf_counter()
    while elapsed < SAMPLE_SECONDS:
        call()
        calls += 1
        elapsed = time.perf_counter() - start
    return elapsed / calls


def _is_eliminated(timing: Timing, timings: list[Timing]) -> bool:
    if timing.is_fastrnn or not timing.samples:
        return False
    best = min(timing.first_call, *timing.samples)  # So that one outlier does not eliminate the fastest peer.
    has_enough_samples = best > LONG_CALL_SECONDS or len(timing.samples) >= MIN_ROUNDS
    fastest_median = min(peer.median for peer in timings if peer.samples and not peer.is_fastrnn)
    return has_enough_samples and best > ELIMINATION_RATIO * fastest_median
