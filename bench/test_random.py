"""Freshly drawn configurations against torch.nn, to find slow cases that the fixed workloads miss."""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import pytest

from bench.implementations import on_fastrnn
from bench.runner import Implementation, vary_thread_count
from bench.workloads import PEER_TOLERANCE, Problem, compute_input_scale
from reference.cells import CELLS
from tests.compare import assert_close_if_conditioned

torch = pytest.importorskip("torch")

from bench.implementations import on_torch  # noqa: E402

CONFIGURATION_COUNT = 200
MAX_SIZES = {"N": 512, "T": 5000, "D": 512, "H": 1024}


@dataclass(frozen=True)
class Configuration:
    cell: str
    N: int
    T: int
    D: int
    H: int
    layers: int = 1
    directions: int = 1
    has_lengths: bool = False

    def __str__(self):
        options = f"-x{self.layers}" * (self.layers > 1) + "-bi" * (self.directions > 1) + "-ragged" * self.has_lengths
        return f"{self.cell}-N{self.N}-T{self.T}-D{self.D}-H{self.H}{options}"

    @property
    def estimated_peer_seconds(self):
        """An estimate from PyTorch on two Zen 5 cores, so that a seed draws the same on any machine."""
        columns = CELLS[self.cell].gates * self.H
        inputs = self.D if self.layers == 1 else max(self.D, self.directions * self.H)
        products = 6 * self.N * (inputs + self.H) * columns / 100e9
        weight_gradient = 4 * self.H * columns / 5e9
        overhead = 1e-5 if self.cell == "lstm" and not self.has_lengths else 2e-4
        # For a packed batch, each step's backward pass fills a gradient as large as the whole batch.
        refill = self.has_lengths * 4 * self.N * self.T * columns / 20e9
        return self.layers * self.directions * self.T * (products + weight_gradient + overhead + refill)


def draw_configurations(seed):
    rng = np.random.default_rng(seed)
    configurations = {}
    while len(configurations) < CONFIGURATION_COUNT:
        sizes = {name: int((max_size + 1) ** rng.random()) for name, max_size in MAX_SIZES.items()}
        config = Configuration(str(rng.choice(["lstm", "gru", "gru_reset_after", "rnn_tanh"])), **sizes)
        if config.cell != "gru":  # The reset-before form exists only as a single NumPy layer.
            layers, directions = int(rng.choice([1, 1, 2, 3])), int(rng.choice([1, 1, 2]))
            config = replace(config, layers=layers, directions=directions, has_lengths=rng.random() < 0.3)
        if config.estimated_peer_seconds <= 1:
            configurations[str(config)] = config
    return configurations


def pytest_generate_tests(metafunc):
    configurations = draw_configurations(metafunc.config.getoption("race_seed"))
    metafunc.parametrize("config", configurations.values(), ids=configurations.keys())


def build_pass(config, nn, dtype=torch.float32, perturb=None):
    """A forward and backward pass, on the same float32 numbers whatever the library and dtype.

    `perturb`, if given, is applied to each array of those numbers.
    """
    torch.manual_seed(0)
    module = getattr(nn, on_torch.CLASSES[config.cell])(
        config.D, config.H, config.layers, bidirectional=config.directions == 2
    )
    module.to(dtype)
    lengths = torch.randint(1, config.T + 1, (config.N,))
    lengths[0] = config.T
    x = (torch.randn(config.T, config.N, config.D) * compute_input_scale(config.D, config.H)).to(dtype)
    dy = torch.randn(config.T, config.N, config.directions * config.H).to(dtype)
    if config.has_lengths:
        x, dy = (torch.nn.utils.rnn.pack_padded_sequence(padded, lengths, enforce_sorted=False) for padded in (x, dy))

    def get_data(sequence):
        return sequence.data if config.has_lengths else sequence

    leaves = {"x": get_data(x).requires_grad_(), **dict(module.named_parameters())}
    names, tensors = ["y", *(f"d{name}" for name in leaves)], tuple(leaves.values())
    for tensor in (*tensors, get_data(dy)) if perturb else ():
        tensor.detach().numpy()[...] = perturb(tensor.detach().numpy())

    def call():
        y = get_data(module(x)[0])
        return dict(zip(names, (y, *torch.autograd.grad(y, tensors, get_data(dy))), strict=True))

    return call


def make_implementation(config, nn, expected, tolerance=None):
    def compare(result, name):
        def recompute(perturb):
            return build_pass(config, torch.nn, torch.float64, perturb)()[name].detach().numpy()

        actual, expected_array = result[name].detach().numpy(), expected[name].detach().numpy()
        assert_close_if_conditioned(actual, expected_array, name, recompute, tolerance)

    def check(result):
        for name in expected:
            compare(result, name)

    return Implementation(nn.__name__, build_pass(config, nn), check, on_torch.limit_threads)


def test_random(run_benchmark, pytestconfig, config):
    if config.cell == "gru":
        problem = Problem.draw("gru_reset_after", config.N, config.T, config.D, config.H)
        subject, peers = on_fastrnn.make_training(problem.list_variants()[-1]), on_torch.make_training(problem)
    else:
        nn = pytest.importorskip("fastrnn.torch", exc_type=ImportError)
        make_checked = partial(make_implementation, config, expected=build_pass(config, torch.nn, torch.float64)())
        subject, peers = make_checked(nn), vary_thread_count(make_checked(torch.nn, tolerance=PEER_TOLERANCE))
    note = f"Drawn with `--race-seed {pytestconfig.getoption('race_seed')}`."
    run_benchmark("random", str(config), [replace(subject, name="fastrnn")], peers, note=note)
