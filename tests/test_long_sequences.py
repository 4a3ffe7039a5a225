"""Long sequences through the public interfaces: exact gradients, bounded memory, interrupts and MemoryError."""

import signal
import tracemalloc
from functools import partial
from unittest import mock

import numpy as np
import pytest

import fastrnn
from fastrnn import layers, many_to_one
from fastrnn.cells import LSTM
from fastrnn.engine import ExecutionPlan, Options, Weights, checkpointing, dropout, memory, plan, pool
from fastrnn.engine.observers import observers
from reference import layers as reference_layers
from tests.compare import assert_close

CELLS = {
    "tanh": (layers.TimeRNN, 1, {}),
    "relu": (layers.TimeRNN, 1, {"nonlinearity": "relu"}),
    "lstm": (layers.TimeLSTM, 4, {}),
    "gru": (layers.TimeGRU, 3, {}),
    "gru_reset_after": (layers.TimeGRU, 3, {"reset_after": True}),
}


@pytest.fixture(autouse=True)
def restore_budget():
    budget = fastrnn.get_memory_budget()
    yield
    fastrnn.set_memory_budget(budget)


def draw_weights(gates, D, H, dtype=np.float32, biases=()):
    rng = np.random.default_rng(0)
    shapes = (D, gates * H), (H, gates * H), (*biases, gates * H)
    return [(rng.uniform(-1, 1, shape) / np.sqrt(H)).astype(np.float32).astype(dtype) for shape in shapes]


def make_layer(cell, D, H, dtype=np.float32, **options):
    kind, gates, cell_options = CELLS[cell]
    return kind(*draw_weights(gates, D, H, dtype, (2,) * ("reset_after" in cell_options)), **cell_options, **options)


def make_last_step_lstm(D, H, dtype=np.float32, stateful=False):
    """Its forget gates are so close to 1 that the gradient decays over about 160,000 steps."""
    Wx, Wh, b = draw_weights(4, D, H, dtype)
    b[:H], b[2 * H : 3 * H] = 12, -12
    return many_to_one.TimeLSTM(Wx, Wh, b, stateful)


def make_cumsum_layer(D=1, dtype=np.float32):
    return layers.TimeRNN(np.ones((D, 1), dtype), np.ones((1, 1), dtype), np.zeros(1, dtype), nonlinearity="relu")


def draw_normal(*shape):
    return np.random.default_rng(1).standard_normal(shape, np.float32)


def get_hidden_state(state):
    return state[0] if isinstance(state, tuple) else state


def broadcast_ones(*shape, dtype=np.float32):
    return np.broadcast_to(np.ones((), dtype), shape)


def measure_peak_bytes(run):
    """The peak allocation of `run`, after compilation and with an empty buffer pool."""
    run()
    with mock.patch.object(pool, "_entries", {}):
        tracemalloc.start()
        try:
            run()
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()


def assert_recomputing_changes_nothing(run):
    with fastrnn.profile() as stored:
        expected = [np.array(result) for result in run()]
    fastrnn.set_memory_budget(0)
    with fastrnn.profile() as recomputed:
        actual = run()
    assert not any(layer.phases["recomputation"] for layer in stored.layers)
    assert all(layer.phases["recomputation"] for layer in recomputed.layers)
    for result, stored_result in zip(actual, expected, strict=True):
        assert np.isfinite(stored_result).all()
        np.testing.assert_array_equal(result, stored_result)


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("cell", CELLS)
def test_recomputing_gives_the_same_bits(cell, reverse):
    N, T, D, H = 12, 7001, 3, 20
    rows = {"lengths": np.linspace(0, T, N).astype(int), "resets": draw_normal(N, T) > 3}

    def run():
        layer = make_layer(cell, D, H, stateful=True, reverse=reverse)
        layer.set_state(draw_normal(N, H), draw_normal(N, H) if cell == "lstm" else None)
        hs = layer.forward(draw_normal(N, T, D), **rows)
        return hs, layer.backward(draw_normal(N, T, H), draw_normal(N, H)), layer.h, layer.dh, *layer.grads

    assert_recomputing_changes_nothing(run)


@pytest.mark.parametrize("rows", ["packed", "lengths and resets", "last only"])
@pytest.mark.parametrize(
    ("kind", "options"),
    [("LSTM", {}), ("LSTM", {"proj_size": 7, "bidirectional": True}), ("GRU", {"bidirectional": True}), ("RNN", {})],
    ids=["lstm", "projected-both-ways", "gru-both-ways", "rnn"],
)
@pytest.mark.parametrize("masks", ["stored", "hashed"])
def test_recomputing_a_stack_with_dropout_gives_the_same_bits(kind, options, rows, masks, monkeypatch):
    torch, nn = pytest.importorskip("torch"), pytest.importorskip("fastrnn.torch")
    monkeypatch.setattr(nn.dropout, "DRAW_BYTES", 0 if masks == "stored" else 10**9)
    N, T = 12, 14_001 if kind == "RNN" else 7001  # several spans
    lengths = torch.linspace(1, T, N).long()

    def run():
        torch.manual_seed(0)
        module = getattr(nn, kind)(3, 20, 2, dropout=0.3, **options)
        x = torch.randn(T, N, 3, requires_grad=True)
        if rows == "packed":
            y = module(torch.nn.utils.rnn.pack_padded_sequence(x, lengths, enforce_sorted=False))[0].data
        elif rows == "last only":
            y = get_hidden_state(module(x, last_only=True)[1])
        else:
            y = module(x, lengths=lengths, resets=torch.rand(T, N) < 0.001)[0]
        gradients = torch.autograd.grad(y, (x, *module.parameters()), torch.randn_like(y))
        return [tensor.detach().numpy() for tensor in (y, *gradients)]

    assert_recomputing_changes_nothing(run)


@pytest.mark.parametrize("budget", [0, memory.DEFAULT_BUDGET])
def test_chunked_dropout_draws_the_same_mask(budget):
    fastrnn.set_memory_budget(budget)
    torch, nn = pytest.importorskip("torch"), pytest.importorskip("fastrnn.torch")
    module, x = nn.GRU(3, 5, 2, dropout=0.5, bidirectional=True), torch.from_numpy(draw_normal(50, 4, 3))

    def run():
        torch.manual_seed(0)
        return module(x)[0]

    whole = run()
    with mock.patch.object(dropout, "MAX_CALL_ELEMENTS", 130):
        assert torch.equal(run(), whole)


def test_recomputed_gradients_match_the_reference():
    fastrnn.set_memory_budget(0)
    xs, dhs = draw_normal(8, 2500, 3), draw_normal(8, 2500, 40)
    layer_under_test, reference = (
        make_layer("lstm", 3, 40, np.float64),
        reference_layers.TimeLSTM(*draw_weights(4, 3, 40, np.float64)),
    )
    results = [(layer.forward(xs), layer.backward(dhs), *layer.grads) for layer in (layer_under_test, reference)]
    for name, actual, expected in zip(("hs", "dxs", "dWx", "dWh", "db"), *results, strict=True):
        assert_close(actual, expected, name)


def test_recomputation_uses_far_less_than_the_default_budget():
    assert fastrnn.get_memory_budget() <= 512e6
    xs = broadcast_ones(4, 100_000, 8)  # its tape would take 640 MB

    def run():
        layer = make_last_step_lstm(8, 64)
        layer.backward(layer.forward(xs))

    assert measure_peak_bytes(run) - xs.size * 4 < 12e6


@pytest.mark.parametrize("directions", [1, 2])
@pytest.mark.parametrize("T", [20, 78])
def test_one_span_of_a_deep_stack_fits_the_default_budget(T, directions):
    arrays = [[Weights(*draw_weights(4, directions * 128, 128))] * directions] * 40
    execution_plan = ExecutionPlan(LSTM, arrays, broadcast_ones(256, T, directions * 128), Options(last_only=True))
    assert (
        sum(4 * layer.plan.tape.get_size(256, layer.plan.span) for layer in execution_plan.layers)
        <= memory.DEFAULT_BUDGET
    )


def test_an_rnn_keeps_each_state_once():
    xs = broadcast_ones(8, 5000, 1)
    assert (
        measure_peak_bytes(lambda: many_to_one.TimeRNN(*draw_weights(1, 1, 128)).forward(xs)) < 1.5 * 8 * 5000 * 128 * 4
    )


def test_stack_memory_grows_as_the_square_root_of_T():
    torch, nn = pytest.importorskip("torch"), pytest.importorskip("fastrnn.torch")
    fastrnn.set_memory_budget(0)
    module = nn.RNN(1, 16, 2, dropout=0.2)

    def measure_peak(T):
        x = torch.ones(1, 1, 1).expand(T, 2048, 1)  # so many rows that checkpoints are as large as the tape
        return measure_peak_bytes(lambda: module(x, last_only=True)[1].sum().backward())

    assert measure_peak(1600) < 4.4 * measure_peak(
        100
    )  # the interval is a whole number of spans, which costs up to a tenth


def test_the_gradient_reaches_the_first_of_150000_steps():
    xs = draw_normal(4, 150_000, 8)

    def compute_first_gradient(dtype):
        layer = make_last_step_lstm(8, 64, dtype)
        layer.forward(xs)
        return layer.backward(draw_normal(4, 64))[:, 0]

    expected = compute_first_gradient(np.float64)
    assert np.abs(expected).max() > 1e-7
    assert_close(compute_first_gradient(np.float32), expected, tolerance=1e-3)


@pytest.mark.parametrize("data", ["noise", "constant"])
@pytest.mark.parametrize("cell", ["tanh", "lstm", "gru_reset_after"])
def test_float32_weight_gradients_are_accurate_over_a_million_steps(cell, data):
    """Equal terms are the worst case: each addition rounds the same way."""
    draw = draw_normal if data == "noise" else broadcast_ones
    xs, dhs = draw(1, 1_000_000, 2), draw(1, 1_000_000, 3)
    single, double = (make_layer(cell, 2, 3, dtype) for dtype in (np.float32, np.float64))
    for layer in single, double:
        layer.forward(xs)
        layer.backward(dhs, need_dx=False)
    for name, actual, expected in zip(("dWx", "dWh", "db"), single.grads, double.grads, strict=True):
        assert_close(actual, expected, name, tolerance=1e-4)


@pytest.mark.parametrize("budget", [0, 512_000_000])
def test_the_sum_of_70000_ones_is_exact(budget):
    fastrnn.set_memory_budget(budget)
    layer = make_cumsum_layer()
    assert layer.forward(broadcast_ones(3, 70_000, 1))[:, -1].tolist() == [[70_000]] * 3
    assert (layer.backward(None, np.ones((3, 1))) == 1).all()


@pytest.mark.parametrize("stored_as", [np.float32, np.int16])
def test_inference_reads_a_memory_map_in_place(tmp_path, stored_as):
    np.save(tmp_path / "xs.npy", (3 * draw_normal(1, 1_000_000, 4)).astype(stored_as))
    xs, layer = np.load(tmp_path / "xs.npy", mmap_mode="r"), make_last_step_lstm(4, 8)
    short, long = (measure_peak_bytes(lambda T=T: layer.infer(xs[:, :T])) for T in (100_000, 1_000_000))
    assert long < short + 10_000 < 1e6


def test_a_stack_of_modules_infers_in_constant_memory():
    torch, nn = pytest.importorskip("torch"), pytest.importorskip("fastrnn.torch")
    module, x = nn.GRU(2, 8, 2), torch.ones(1, 1, 2).expand(1_000_000, 1, 2)
    with (
        torch.no_grad(),
        mock.patch.object(plan, "choose_span", lambda *_: 25_000),
    ):  # a shorter last span has its own buffer
        short, long = (measure_peak_bytes(lambda T=T: module(x[:T], last_only=True)) for T in (100_000, 1_000_000))
    assert long < short + 10_000 < 2e6


def test_chunked_inference_matches_a_single_call():
    xs, layer = draw_normal(3, 30_000, 4), make_last_step_lstm(4, 20, stateful=True)
    whole = layer.infer(xs)
    layer.reset_state()
    for chunk in np.split(xs, [1, 1, 8, 1000, 22_222], axis=1):
        last = layer.infer(chunk)
    assert_close(last, whole)


@pytest.mark.parametrize("strided_axis", ["rows", "steps", "inputs"])
def test_input_offsets_do_not_overflow_int32(tmp_path, strided_axis):
    """The file is sparse: only the pages that are touched exist."""
    axis, stride = ("rows", "steps", "inputs").index(strided_axis), 2**30 + 7
    file = np.memmap(tmp_path / "sparse", np.float32, "w+", shape=(3, stride))
    xs, dhs = (np.moveaxis(file[:, start : start + 9].reshape(3, 3, 3), 0, axis) for start in (0, 9))
    xs[...], dhs[...] = draw_normal(2, 3, 3, 3)
    assert xs.strides[axis] == 4 * stride
    strided, contiguous = make_layer("lstm", 3, 3), make_layer("lstm", 3, 3)
    np.testing.assert_array_equal(strided.forward(xs), contiguous.forward(xs.copy()))
    np.testing.assert_array_equal(strided.backward(dhs), contiguous.backward(dhs.copy()))
    np.testing.assert_array_equal(strided.grads[0], contiguous.grads[0])


def test_output_offsets_do_not_overflow_int32(tmp_path):
    """The third row of the output starts beyond 2**31. Only the first span runs, so the file stays sparse."""
    outputs = []

    def allocate_sparse(shape, dtype):
        outputs.append(np.asarray(np.memmap(tmp_path / str(len(outputs)), dtype, "w+", shape=shape)))
        return outputs[-1]

    with (
        mock.patch.object(memory, "make_output_allocator", lambda *layout: partial(allocate_sparse, *layout)),
        mock.patch.object(memory, "check_available_memory"),
        InterruptAfterCalls(1),
        pytest.raises(KeyboardInterrupt),
    ):
        make_cumsum_layer().infer(broadcast_ones(3, 2**30 + 7, 1))
    assert outputs[0][:, :3, 0].tolist() == [[1, 2, 3]] * 3


class InterruptAfterCalls:
    """Raise KeyboardInterrupt after kernel call number `count`."""

    def __init__(self, count):
        self.count, self.calls = count, []

    def __call__(self, call):
        self.calls.append(call)
        if len(self.calls) == self.count:
            signal.default_int_handler(signal.SIGINT, None)

    def __enter__(self):
        observers.append(self)
        return self

    def __exit__(self, *error):
        observers.remove(self)


@pytest.mark.parametrize(("N", "H"), [(1, 1), (4, 64), (1, 1024), (256, 512)])
def test_an_interrupt_has_bounded_latency_and_keeps_the_state(N, H):
    layer, h = make_last_step_lstm(8, H, stateful=True), draw_normal(N, H)
    layer.set_state(h.copy(), h.copy())
    with InterruptAfterCalls(1) as observer, pytest.raises(KeyboardInterrupt):
        layer.infer(broadcast_ones(N, 10**9, 8))
    assert observer.calls[0].flops < 15e9 and len(observer.calls[0].steps) < 1e6
    np.testing.assert_array_equal([layer.h, layer.c], [h, h])


def test_prefaulting_pages_changes_no_result():
    torch, nn = pytest.importorskip("torch"), pytest.importorskip("fastrnn.torch")
    layer, module = make_layer("gru", 3, 5), nn.GRU(3, 5, 2, bidirectional=True)
    xs = draw_normal(40, 2000, 3)

    def run():
        hs, x = layer.forward(xs), torch.from_numpy(xs[:, :7]).requires_grad_()
        return hs, layer.backward(hs), torch.autograd.grad(module(x)[0].sum(), x)[0].numpy()

    expected = run()
    with mock.patch.multiple(checkpointing, HUGE_PAGE_BYTES=1, PAGES_PER_TOUCH=3):
        np.testing.assert_equal(run(), expected)


def test_an_interrupted_backward_pass_can_be_repeated():
    fastrnn.set_memory_budget(0)
    layer = make_last_step_lstm(8, 64)
    dh = layer.forward(draw_normal(4, 5000, 8))
    expected = layer.backward(dh), layer.grads[1].copy()
    with InterruptAfterCalls(3), pytest.raises(KeyboardInterrupt):
        layer.backward(dh)
    np.testing.assert_array_equal(layer.backward(dh), expected[0])
    np.testing.assert_array_equal(layer.grads[1], expected[1])


@pytest.mark.parametrize("rows", ["full", "lengths", "resets", "integer resets"])
@pytest.mark.parametrize(("N", "T"), [(4, 10**13), (10**13, 4), (10**8, 10**8), (10**13, 0)])
def test_an_oversized_pass_raises_memory_error(N, T, rows):
    options = {
        "full": {},
        "lengths": {"lengths": np.broadcast_to(T, N)},
        "resets": {"resets": broadcast_ones(N, T, dtype=bool)},
        "integer resets": {"resets": broadcast_ones(N, T, dtype=int)},
    }[rows]
    layer = make_layer("lstm", 8, 64)
    hs = layer.forward(draw_normal(2, 3, 8))
    expected = layer.backward(hs)
    with pytest.raises(MemoryError, match=r"needs [\d,.]+ GB and [\d,.]+ GB is available; use fewer rows"):
        layer.forward(broadcast_ones(N, T, 8), **options)
    np.testing.assert_array_equal(layer.backward(hs), expected)


@pytest.mark.parametrize("shape", [(3, 1), (1, 9), (1, 1)])
def test_broadcast_lengths_and_resets_act_as_their_copies(shape):
    layer, xs, resets = make_layer("gru", 2, 4), draw_normal(3, 9, 2), np.broadcast_to(draw_normal(*shape) > 0, (3, 9))
    lengths = np.broadcast_to(7, 3)
    np.testing.assert_array_equal(layer.forward(xs, lengths, resets), layer.forward(xs, lengths.copy(), resets.copy()))


@pytest.mark.parametrize("options", [{}, {"num_layers": 2, "bidirectional": True}], ids=["one", "stack"])
def test_an_oversized_module_pass_raises_memory_error(options):
    torch, nn = pytest.importorskip("torch"), pytest.importorskip("fastrnn.torch")
    x, resets = torch.ones(1, 1, 1).expand(10**12, 4, 8), torch.zeros(1, 1, dtype=torch.bool).expand(10**12, 4)
    with pytest.raises(MemoryError, match="ask for the last step's output only"):
        nn.LSTM(8, 64, **options)(x, lengths=[1, 2, 3, 4], resets=resets)


def test_an_oversized_input_gradient_raises_memory_error():
    layer = make_cumsum_layer(D=4096)
    hs = layer.forward(broadcast_ones(4, 2500, 4096))
    with mock.patch.object(memory, "_get_available_bytes", return_value=10**8):
        with pytest.raises(MemoryError, match=r"needs 0\.2 GB .* without the gradient of the input"):
            layer.backward(hs)
        assert layer.backward(hs, need_dx=False) is None


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("dtype", [np.float32, np.int16])
def test_a_recomputing_pass_copies_all_its_arguments(reverse, dtype):
    N, T, D, H = 12, 7001, 3, 20
    fastrnn.set_memory_budget(20_000_000)

    def run(overwrite):
        layer = make_layer("lstm", D, H, stateful=True, reverse=reverse)
        xs, h0, c0 = (3 * draw_normal(N, T, D)).astype(dtype), draw_normal(N, H), draw_normal(N, H)
        lengths, resets = np.linspace(0, T, N).astype(int), draw_normal(N, T) > 3
        layer.set_state(h0, c0)
        with fastrnn.profile() as profile:
            hs = layer.forward(xs, lengths, resets)
            for array in (xs, h0, c0, lengths, resets, hs, layer.h, layer.c) if overwrite else ():
                array[...] = 1
            dxs = layer.backward(draw_normal(N, T, H))
        assert profile.layers[0].phases["recomputation"]
        return dxs, layer.dh, layer.dc, *layer.grads

    np.testing.assert_equal(run(overwrite=True), run(overwrite=False))


@pytest.mark.parametrize("step", [0, 3500, 7000])
def test_a_modified_input_is_reported_if_its_copy_exceeds_the_budget(step):
    fastrnn.set_memory_budget(0)
    layer, xs = make_layer("lstm", 3, 20), draw_normal(12, 7001, 3)
    hs = layer.forward(xs)
    expected = layer.backward(hs), *(gradient.copy() for gradient in layer.grads)
    xs[5, step, 1] *= -1
    with pytest.raises(RuntimeError, match="xs was modified between forward and backward"):
        layer.backward(2 * hs)
    np.testing.assert_equal(tuple(layer.grads), expected[1:])
    xs[5, step, 1] *= -1
    np.testing.assert_equal((layer.backward(hs), *layer.grads), expected)
