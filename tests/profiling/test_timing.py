"""The measurements of `fastrnn.profile`. Tests that depend on a duration use a mock clock."""

import itertools
import json
import time
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest

import fastrnn
from fastrnn.codegen.jit import build_listeners
from fastrnn.engine import ExecutionPlan, Pass
from fastrnn.engine.observers import observers
from fastrnn.layers import TimeLSTM
from fastrnn.optimizers import SGD
from fastrnn.profiling import timing

N, T, D, H = 4, 30, 3, 16
XS = np.ones((N, T, D), np.float32)


def make_lstm(kind=TimeLSTM):
    return kind(*(np.full(shape, 0.01, np.float32) for shape in ((D, 4 * H), (H, 4 * H), 4 * H)))


def run_training_pass(layer, xs=XS):
    return layer.backward(layer.forward(xs))


def test_steps_flops_and_memory_are_recorded_per_layer():
    first, second = make_lstm(), make_lstm()
    with fastrnn.profile() as p:
        run_training_pass(first), run_training_pass(first), second.infer(XS, lengths=[T, 1, 0, 2])
    run_training_pass(first)
    row_flops = 2 * (D + H) * 4 * H
    assert [(layer.name, layer.steps, layer.flops) for layer in p.layers] == [
        ("TimeLSTM", 2 * T, 6 * N * T * row_flops),
        ("TimeLSTM #2", T, (T + 3) * row_flops),
    ]
    trained, inferred = ([phase for phase, seconds in layer.phases.items() if seconds] for layer in p.layers)
    assert trained == ["packing", "input product", "recurrence", "backward", "weight gradients"]
    assert inferred == trained[:3]
    assert p.layers[0].peak_bytes - p.layers[1].peak_bytes >= N * T * 6 * H * 4  # the tape


def test_recomputation_is_a_phase_that_adds_no_work_and_saves_memory():
    xs, budget, layers = np.ones((N, 60_000, D), np.float32), fastrnn.get_memory_budget(), []
    for size in 0, budget:
        fastrnn.set_memory_budget(size)
        with fastrnn.profile() as p:
            run_training_pass(make_lstm(), xs)
        layers += p.layers
    recomputed, stored = layers
    assert (recomputed.steps, recomputed.flops) == (stored.steps, stored.flops)
    assert recomputed.phases["recomputation"] > stored.phases["recomputation"] == 0
    assert stored.peak_bytes > N * 60_000 * 6 * H * 4 > 10 * recomputed.peak_bytes


@pytest.mark.parametrize("max_events", [10, 1000])
def test_time_is_attributed_to_each_category_and_sums_to_the_wall_time(tmp_path, max_events):
    """Each reading of the clock takes a second, and the pauses far longer."""
    readings, paused = itertools.count(), [0]

    class SlowToConvert:
        def __array__(self, dtype=None, copy=None):
            paused[0] += 1e4
            start = time.perf_counter()
            paused[0] += 1e5
            for listener in build_listeners:
                listener("kernel", start, time.perf_counter())
            return XS

    layer = make_lstm()
    run_training_pass(layer), SGD(0.1).update(layer.params, layer.grads)  # so that no real kernel is loaded below
    with (
        mock.patch.object(time, "perf_counter", lambda: next(readings) + paused[0]),
        mock.patch.object(timing, "MAX_EVENTS", max_events),
        fastrnn.profile() as p,
    ):
        for _ in range(10):
            run_training_pass(layer, SlowToConvert())
            SGD(0.1).update(layer.params, layer.grads)
            paused[0] += 1e6
    assert sum(p.parts.values()) == pytest.approx(p.wall_seconds)
    assert p.layers[0].seconds == pytest.approx(20)
    assert p.other == pytest.approx({"checks and allocation": 1e5, "SGD": 10}, rel=0.01)
    assert (p.compile_seconds, p.outside_seconds) == pytest.approx((1e6, 1e7), rel=0.01)
    p.export_chrome_trace(tmp_path / "trace.json")
    trace = json.loads((tmp_path / "trace.json").read_text())
    assert bool(trace["otherData"]["events left out"]) == (len(trace["traceEvents"]) == max_events)


def test_exit_restores_the_methods_and_results_do_not_change():
    methods, layer = (ExecutionPlan.__init__, Pass.forward, TimeLSTM.forward, SGD.update), make_lstm()
    expected = run_training_pass(layer)
    with pytest.raises(ValueError, match="xs has shape"), fastrnn.profile() as outer:
        with fastrnn.profile() as inner:
            np.testing.assert_array_equal(run_training_pass(layer), expected)
        run_training_pass(layer)
        run_training_pass(layer, XS[0])
    assert (inner.layers[0].steps, outer.layers[0].steps) == (T, 2 * T)
    assert methods == (ExecutionPlan.__init__, Pass.forward, TimeLSTM.forward, SGD.update)
    assert not observers and not build_listeners
    with pytest.raises(RuntimeError, match="entered before"), outer:
        pass


def test_other_threads_and_streams_are_recorded():
    step = make_lstm().frozen().step
    step(XS[:, 0])
    with fastrnn.profile() as p, ThreadPoolExecutor(3) as pool:
        step(XS[:, 0])
        list(pool.map(run_training_pass, [make_lstm() for _ in range(6)]))
    assert [layer.steps for layer in p.layers] == [1] + [T] * 6


def test_report_and_trace_keep_a_name_as_text(tmp_path):
    name = '[/red] "é" :smile:'
    with fastrnn.profile() as p:
        run_training_pass(make_lstm(type(name, (TimeLSTM,), {})))
    assert str(p).count(name) == 2
    assert all(word in str(p) for word in ("GFLOP/s", "of peak", "outside fastrnn", "compiling", *timing.PHASES))
    p.export_chrome_trace(tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    kernel, method = (next(e for e in events if e["name"] == name + end) for end in (" backward", ".backward"))
    assert 0 < method["ts"] < kernel["ts"] < kernel["ts"] + kernel["dur"] < method["ts"] + method["dur"]
    assert kernel["ph"] == "X" and kernel["args"]["steps"] == T


def test_a_profile_without_a_forward_pass_prints():
    layer = make_lstm()
    hs = layer.forward(XS)
    with fastrnn.profile() as empty:
        pass
    with fastrnn.profile() as p:
        layer.backward(hs)
    assert empty.outside_seconds == empty.wall_seconds and "layer" not in str(empty)
    assert p.layers[0].seconds_per_step is None and "TimeLSTM" in str(p)


def test_each_layer_and_direction_of_a_module_is_recorded():
    torch, nn = pytest.importorskip("torch"), pytest.importorskip("fastrnn.torch")
    module = nn.GRU(D, H, 2, bidirectional=True)
    with fastrnn.profile() as p:
        module(torch.ones(T, N, D))[0].sum().backward()
    assert [layer.name for layer in p.layers] == ["GRU", "GRU[1] reverse", "GRU[2]", "GRU[3] reverse"]
    assert all(layer.steps == T and layer.phases["backward"] for layer in p.layers)
