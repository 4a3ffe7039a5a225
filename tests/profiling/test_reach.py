"""Gradient reach and gate saturation, on networks with known results."""

import copy
import math
import tracemalloc

import numpy as np
import pytest

import fastrnn
from fastrnn import gradient_reach
from fastrnn.engine.observers import observers
from fastrnn.layers import TimeBiLSTM, TimeGRU, TimeLSTM, TimeRNN
from tests.compare import assert_close

H = 5


def logit(p):
    return math.log(p / (1 - p))


def make_bias_only_layer(kind, biases, **options):
    """A layer whose gates depend on their biases alone."""
    b = np.repeat(np.array(biases, float), H, axis=-1)
    return kind(np.zeros((2, b.shape[-1])), np.zeros((H, b.shape[-1])), b, **options)


def make_decaying_layer(cell, rate, **options):
    """On zero input its gradient shrinks by `rate` per step."""
    return {
        "rnn": lambda: TimeRNN(np.ones((2, H)), rate * np.eye(H), np.zeros(H), **options),
        "lstm": lambda: make_bias_only_layer(TimeLSTM, [logit(rate), 0, 0, 40], **options),
        "gru": lambda: make_bias_only_layer(TimeGRU, [logit(1 - rate), 0, 0], **options),
        "reset after": lambda: make_bias_only_layer(
            TimeGRU, [[logit(rate), 0, 0], [0, 0, 0]], reset_after=True, **options
        ),
    }[cell]()


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("rate", [0.5, 0.9, 0.99])
@pytest.mark.parametrize("cell", ["rnn", "lstm", "gru", "reset after"])
def test_norms_decay_at_the_known_rate(cell, rate, reverse):
    reach = gradient_reach(make_decaying_layer(cell, rate, reverse=reverse), np.zeros((40, 2500, 2)))
    assert_close(reach.layers[0].norms, rate ** np.arange(2500))
    assert reach.steps == math.ceil(math.log(0.01, rate))
    assert f"99% of the gradient lies in the last {reach.steps} of 2,500 steps\n" in str(reach)


@pytest.mark.parametrize("reverse", [False, True])
def test_distance_counts_from_each_rows_own_end_and_padding_is_not_read(reverse):
    xs = np.zeros((3, 30, 2))
    xs[0, 10:] = xs[2] = np.nan
    (layer,) = gradient_reach(make_decaying_layer("rnn", 0.8, reverse=reverse), xs, lengths=[10, 30, 0]).layers
    assert_close(layer.norms, 0.8 ** np.arange(30) * np.repeat([2, 1], [10, 20]) / 3)


def test_each_direction_of_a_bidirectional_layer_has_its_own_rate():
    layer = TimeBiLSTM(*make_decaying_layer("lstm", 0.5).params, *make_decaying_layer("lstm", 0.9).params)
    assert [direction.steps for direction in gradient_reach(layer, np.zeros((2, 300, 2))).layers] == [7, 44]


def test_a_reset_ends_the_gradient():
    resets = np.arange(50)[None] == 44
    assert gradient_reach(make_decaying_layer("rnn", 1), np.zeros((1, 50, 2)), resets=resets).steps == 6


def test_the_norms_are_those_of_the_layers_own_backward_pass():
    rng = np.random.default_rng(0)
    params = rng.normal(size=(2, 4 * H)), rng.normal(size=(H, 4 * H)), rng.normal(size=4 * H)
    xs, (dh, h0, c0) = rng.normal(size=(3, 12, 2)), rng.normal(size=(3, 3, H))
    layer = TimeLSTM(*params, stateful=True)
    norms = gradient_reach(layer, xs, dh, h0=h0, c0=c0).layers[0].norms
    layer.set_state(h0, c0)
    layer.forward(xs[:, :-7])
    layer.forward(xs[:, -7:])
    layer.backward(None, dh)
    assert_close(norms[7], np.linalg.norm(np.hstack([layer.dh, layer.dc]), axis=1).mean())


def test_saturation_is_counted_for_each_gate():
    layer = make_bias_only_layer(TimeLSTM, [5, -3, -5, 0])
    layer.params[0][0, -H:-3] = 9  # two of the five output gates follow the first input
    xs = np.zeros((2, 8, 2))
    xs[0, :2, 0], xs[1, :3, 0] = 1, -1
    assert gradient_reach(layer, xs, lengths=[8, 2]).layers[0].saturation == {
        "forget": (0, 1),
        "candidate": (1, 0),
        "input": (1, 0),
        "output": (0.08, 0.08),
    }


def test_a_dead_relu_is_saturated_low():
    layer = TimeRNN(np.array([[1.0, -1]]), np.zeros((2, 2)), np.zeros(2), nonlinearity="relu")
    assert gradient_reach(layer, np.ones((1, 4, 1))).layers[0].saturation == {"hidden": (0.5, 0)}


@pytest.mark.parametrize(
    ("rate", "dh", "steps", "message"),
    [
        (1, None, 1980, "try longer data"),
        (1.1, None, 2000, "try longer data"),
        (2, None, None, "not finite"),
        (0, None, 1, "last 1 of"),
        (0.5, np.zeros((1, H)), 0, "no gradient"),
    ],
)
def test_constant_exploding_and_zero_gradients_are_reported(tmp_path, rate, dh, steps, message):
    reach = gradient_reach(make_decaying_layer("rnn", rate), np.zeros((1, 2000, 2)), dh)
    assert reach.steps == steps and message in str(reach)
    reach.plot(tmp_path / "reach.png")
    assert (tmp_path / "reach.png").read_bytes().startswith(b"\x89PNG")


def test_a_small_constant_tail_sets_reaches_start():
    (layer,) = gradient_reach(make_bias_only_layer(TimeLSTM, [40, 0, 0, logit(0.001)]), np.zeros((1, 5000, 2))).layers
    assert layer.norms[[0, -1]] == pytest.approx([1, 0.001]) and layer.reaches_start


def test_the_layer_is_not_modified():
    layer, xs = make_decaying_layer("rnn", 0.5, stateful=True), np.ones((2, 9, 2))
    hs = layer.forward(xs)
    dxs = layer.backward(hs)
    before = copy.deepcopy([layer.params, layer.grads, layer.h, layer.dh])
    gradient_reach(layer, np.zeros((7, 20, 2)))
    np.testing.assert_equal([layer.params, layer.grads, layer.h, layer.dh], before)
    np.testing.assert_array_equal(layer.backward(hs), dxs)
    assert not observers


def test_probes_are_reduced_span_by_span():
    layer, xs, budget = (
        make_decaying_layer("lstm", 0.9),
        np.broadcast_to(0.0, (8, 50_000, 2)),
        fastrnn.get_memory_budget(),
    )
    fastrnn.set_memory_budget(0)
    gradient_reach(layer, xs)  # compiles the kernels, which takes memory too
    tracemalloc.start()
    try:
        assert gradient_reach(layer, xs).steps == 44
        assert tracemalloc.get_traced_memory()[1] < 30e6  # the probes of all steps would take 160 MB
    finally:
        tracemalloc.stop()
        fastrnn.set_memory_budget(budget)


def test_a_layer_name_is_not_parsed_as_markup(tmp_path):
    name = r"[/bold] $\oops$ :smile:"
    layer = type(f"_{name}", (TimeRNN,), {})(np.ones((1, 1)), np.eye(1) / 2, np.zeros(1))
    reach = gradient_reach(layer, np.zeros((1, 9, 1)))
    assert str(reach).count(name) == 2
    assert name in reach.plot(tmp_path / "reach.svg").axes[0].get_legend().get_texts()[0].get_text()


@pytest.mark.parametrize(
    ("shape", "options", "message"),
    [
        ((2, 9, 3), {}, r"expected \(N, T, 2\)"),
        ((2, 0, 2), {}, "no steps"),
        ((0, 9, 2), {}, "no steps"),
        ((2, 9, 2), {"dh": np.ones(H)}, r"dh has shape \(5,\); expected \(2, 5\)"),
        ((2, 9, 2), {"h0": np.ones((3, H))}, r"h0 has shape \(3, 5\); expected \(2, 5\)"),
    ],
)
def test_invalid_data_raises_value_error(shape, options, message):
    with pytest.raises(ValueError, match=message):
        gradient_reach(make_decaying_layer("rnn", 0.5), np.zeros(shape), **options)


def test_an_unsupported_layer_raises_type_error():
    with pytest.raises(TypeError, match="layer is a list; expected a recurrent layer"):
        gradient_reach([], np.zeros((1, 1, 1)))


@pytest.mark.parametrize("layout", ["time first", "batch first", "unbatched", "packed"])
@pytest.mark.parametrize(("kind", "options"), [("RNN", {}), ("GRU", {"bias": False}), ("LSTM", {"proj_size": 3})])
def test_the_norms_of_a_stack_match_autograd(kind, options, layout):
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    module = getattr(torch.nn, kind)(2, H, 2, dropout=0.5, **options).double().eval()
    x = torch.randn(10, 1 if layout == "unbatched" else 3, 2).double()
    dh = torch.randn(x.shape[1], options.get("proj_size", H)).double()
    _, state = module(x[:-4])
    gradients = torch.autograd.grad(module(x[-4:], state)[0][-1], state, dh)
    expected = torch.cat(gradients, dim=2).norm(dim=2).mean(dim=1)[-1]

    module.train().batch_first = layout == "batch first"
    packed = torch.nn.utils.rnn.pack_sequence(x.unbind(1))
    x = {"time first": x, "batch first": x.transpose(0, 1), "unbatched": x[:, 0], "packed": packed}[layout]
    random_state = torch.get_rng_state()
    reach = gradient_reach(module, x, dh)
    assert [layer.name for layer in reach.layers] == [kind, f"{kind}[1]"]
    assert_close(reach.layers[1].norms[4], expected.numpy())
    assert all(parameter.grad is None for parameter in module.parameters())
    assert module.training and torch.equal(torch.get_rng_state(), random_state)


def test_each_direction_of_a_module_has_its_own_rate():
    torch, nn = pytest.importorskip("torch"), pytest.importorskip("fastrnn.torch")
    module = nn.RNN(2, H, bias=False, bidirectional=True)
    module.weight_hh_l0.data, module.weight_hh_l0_reverse.data = 0.5 * torch.eye(H), 0.9 * torch.eye(H)
    reach = gradient_reach(module, torch.zeros(300, 2, 2, requires_grad=True))
    assert [layer.steps for layer in reach.layers] == [7, 44] and reach.steps == 44
