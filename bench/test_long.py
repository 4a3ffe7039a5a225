"""Long sequences. Memory is measured in a fresh process. The weights let the gradient reach the first step.

PyTorch's million steps need 18 GB free; `-k "not million"` leaves them out.
"""

import signal
import threading
import time
from dataclasses import replace

import numpy as np
import pytest

import fastrnn
from bench import runner
from bench.runner import MAX_THREAD_COUNT, Implementation, Timing, list_thread_counts
from fastrnn.layers import TimeLSTM
from fastrnn.profiling import worker
from fastrnn.profiling.sweep import CELLS, Case, measure
from fastrnn.profiling.text import format_size
from tests.compare import assert_close

MILLION_STEP_CASE = Case("lstm", N=4, T=1_000_000, D=8, H=64, last_only=True, threads=MAX_THREAD_COUNT)
RECOMPUTING_SECONDS = 30


def make_timing(name, measurements, is_fastrnn):
    samples = [measurement.seconds for measurement in measurements]
    return Timing(name, measurements[0].case.threads, is_fastrnn, samples[0], samples)


def test_a_million_steps_against_pytorch(record):
    pytest.importorskip("torch")
    subject = measure(MILLION_STEP_CASE)
    peers = [measure(replace(MILLION_STEP_CASE, library="PyTorch", threads=count)) for count in list_thread_counts()]
    assert any(subject.first_dx)
    assert_close(np.float32(subject.first_dx), peers[0].first_dx, "first dx", tolerance=1e-3)
    min_peak_bytes = min(peer.peak_bytes for peer in peers)
    note = (
        f"The million steps took {format_size(subject.peak_bytes)} of extra memory, the input gradient included, "
        f"against PyTorch's {format_size(min_peak_bytes)}: {min_peak_bytes / subject.peak_bytes:.0f}x less."
    )
    timings = [make_timing("case", [subject], True), *(make_timing("torch.nn", [peer], False) for peer in peers)]
    record("long", "a million steps, last output", timings, flops=subject.flops, note=note)
    assert min_peak_bytes >= 50 * subject.peak_bytes


@pytest.fixture
def prepare():
    """From a case to its pass, in this process, and random data for it."""

    def prepare_case(case):
        rng = np.random.default_rng(0)
        return worker.make_fastrnn_pass(case, worker.draw_weights(case, rng)), *worker.draw_data(case, rng)

    budget = fastrnn.get_memory_budget()
    yield prepare_case
    fastrnn.set_memory_budget(budget)


@pytest.mark.parametrize("cell", CELLS)
def test_recomputing_against_storing(record, prepare, cell):
    """The target is a ratio of 1 / 1.4 = 0.71 or more."""
    case = replace(MILLION_STEP_CASE, cell=cell, T=50_000, last_only=False)
    run, x, dy = prepare(case)
    expected = run(x, dy)[1]

    def make_implementation(name, budget):
        def call():
            fastrnn.set_memory_budget(budget)
            return run(x, dy)[1]

        def check(dx):
            with fastrnn.profile() as p:
                call()
            assert (p.layers[0].phases["recomputation"] > 0) == (budget == 0)
            np.testing.assert_array_equal(dx, expected)

        return Implementation(name, call, check)

    timings = runner.run_rounds(
        [make_implementation("case", 0)], [make_implementation("baseline", case.budget)], RECOMPUTING_SECONDS
    )
    record("long", f"{cell}: recomputing against storing", timings)


def test_time_per_step_at_ten_million(record, prepare):
    """The target is a ratio of 1 / 1.2 = 0.83 or more. Half of the short passes come before the long one."""
    run, x, dy = prepare(replace(MILLION_STEP_CASE, T=10_000_000, budget=0))
    segments = np.split(x, 1000)
    with fastrnn.profile() as p:
        run(segments[0], dy)
    assert p.layers[0].phases["recomputation"]

    def measure_seconds(sequences):
        start = time.perf_counter()
        for sequence in sequences:
            assert run(sequence, dy)[1][-1].any()
        return time.perf_counter() - start

    before, long, after = measure_seconds(segments[:500]), measure_seconds([x]), measure_seconds(segments[500:])
    timings = [
        Timing(name, MAX_THREAD_COUNT, name == "case", total, [total])
        for name, total in (("case", long), ("baseline", before + after))
    ]
    record("long", "10,000,000 steps against 1,000 x 10,000", timings)


@pytest.mark.parametrize(("N", "H"), [(4, 64), (1, 2048), (256, 1024)])
def test_keyboard_interrupt_is_handled_within_a_second(N, H):
    layer = TimeLSTM(*(np.full(shape, 1e-3, np.float32) for shape in ((8, 4 * H), (H, 4 * H), 4 * H)))
    xs = np.broadcast_to(np.float32(1), (N, 10**9 // (N * H), 8))
    layer.forward(xs[:, :1])
    delay, start = 0.3, time.perf_counter()
    interrupt_timer = threading.Timer(delay, signal.raise_signal, [signal.SIGINT])
    interrupt_timer.start()
    try:
        with pytest.raises(KeyboardInterrupt):
            layer.forward(xs)
    finally:
        interrupt_timer.cancel()
    assert time.perf_counter() - start - delay < 1
