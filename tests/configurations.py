"""Random passes through the engine, checked against the float64 reference under guards.

`python -m tests.configurations COUNT [FIRST_SEED]` checks many of them.
"""

import collections
import contextlib
import dataclasses
import functools
import sys
from unittest import mock

import numpy as np

from fastrnn import cells
from fastrnn.codegen.target import TILE
from fastrnn.engine import ExecutionPlan, Options, Pass, Weights, memory, plan
from fastrnn.engine import layer as layer_module
from fastrnn.engine.schedule import list_divisions, make_schedule, runs_directions_concurrently
from fastrnn.engine.topology import get_topology
from fastrnn.kernels.dropout import apply_hashed_dropout
from fastrnn.numpy import compiled_loop
from reference import stack
from reference.cells import Weights as ReferenceWeights
from tests.compare import assert_close_if_conditioned
from tests.guards import guarded_memory

CELLS = {
    cell.name: cell
    for cell in (
        cells.RNN_TANH,
        cells.RNN_RELU,
        cells.LSTM,
        cells.TORCH_PROJECTED_LSTM._replace(gates="fgio"),
        cells.GRU,
        cells.GRU_RESET_AFTER,
    )
}
DTYPES = (np.dtype(np.float32), np.dtype(np.float64))


@dataclasses.dataclass
class Configuration:
    cell: str
    dtype: np.dtype
    N: int
    T: int
    D: int
    H: int
    P: int = 0
    layers: int = 1
    directions: int = 1
    rows: str = "full"  # or "lengths" or "packed"
    reverse: bool = False
    resets: bool = False
    mask: bool = False
    last_only: bool = False
    dropout: float = 0.0
    recurrent_dropout: bool = False
    threads: int = 1
    span: int = 0  # force spans of this many steps
    from_zero: bool = False
    recompute: bool = False
    schedule: bool = False  # force an arbitrary schedule: small sizes would never choose most of them
    seed: int = 0


def draw_configuration(seed, dtypes=DTYPES):
    """Sizes cluster around the edges of vectors and tiles."""
    rng = np.random.default_rng(seed)
    dtype = dtypes[rng.integers(len(dtypes))]
    lanes = TILE.vector_bytes // dtype.itemsize

    def draw_flag(p):
        return bool(rng.random() < p)

    def draw_size_near(*edges):
        return (
            max(1, int(rng.choice(edges) + rng.integers(-1, 2))) if draw_flag(0.7) else int(rng.integers(1, max(edges)))
        )

    cell = str(rng.choice(list(CELLS)))
    widths = (1, 3, lanes, 2 * lanes, TILE.vectors * lanes, *([260] if draw_flag(0.05) else []))
    return Configuration(
        cell,
        dtype,
        N=0 if draw_flag(0.02) else draw_size_near(1, 2, TILE.rows, 2 * TILE.rows, *([50] if draw_flag(0.1) else [])),
        T=0 if draw_flag(0.02) else draw_size_near(1, 4, 9, *([30] if draw_flag(0.1) else [])),
        D=draw_size_near(*widths),
        H=draw_size_near(*widths),
        P=draw_size_near(*widths) if cell == "projected_lstm" else 0,
        layers=int(rng.choice([1, 1, 1, 2, 3])),
        directions=1 + draw_flag(0.25),
        rows=str(rng.choice(["full", "full", "lengths", "packed"])),
        reverse=draw_flag(0.3),
        resets=draw_flag(0.3),
        last_only=draw_flag(0.2),
        dropout=0.3 * draw_flag(0.3),
        recurrent_dropout=draw_flag(0.2),
        threads=int(rng.choice([1, 2, 3, 4, 6])),
        span=int(rng.integers(1, 5)) * draw_flag(0.3),
        recompute=draw_flag(0.5),
        schedule=draw_flag(0.6),
        mask=draw_flag(0.2),
        seed=seed,
    )


def apply_random_layout(rng, values):
    """The same values, in a random memory layout: Fortran, reversed, strided, unaligned or unchanged."""
    if values is None:
        return None
    kind = rng.integers(6)
    if kind == 0:
        return np.asfortranarray(values)
    if kind == 1:
        axis = int(rng.integers(values.ndim))
        return np.flip(np.flip(values, axis).copy(), axis)
    if kind == 2:
        axis = int(rng.integers(values.ndim))
        return np.repeat(values, 2, axis)[(slice(None),) * axis + (slice(None, None, 2),)]
    if kind == 3:
        unaligned = np.empty(values.nbytes + 1, np.uint8)[1:].view(values.dtype).reshape(values.shape)
        unaligned[...] = values
        return unaligned
    return values


def allocate_in_random_layout(rng, guards, shape, dtype):
    kind = rng.integers(3)
    if kind == 2:
        return guards.allocate_array((*shape, 2), dtype)[..., 0]
    return guards.allocate_array(shape[::-1], dtype).T if kind else guards.allocate_array(shape, dtype)


def draw_schedule(seed, workload, topology, thread_limit):
    """A random valid schedule: small sizes would never choose most of them."""
    rng = np.random.default_rng(seed)
    divisions = list(list_divisions(workload, thread_limit))
    division = divisions[rng.integers(len(divisions))]
    groups, unit_partitions = division[:2]
    packs_chunk_weights, packs_step_weights, own_weights, keeps_totals = map(bool, rng.integers(2, size=4))
    blocks = int(rng.integers(groups, min(workload.N, groups + 4) + 1))
    row_partitions = int(rng.integers(groups, blocks + 1))
    return make_schedule(workload, topology, division)._replace(
        row_partitions=row_partitions,
        packing_tasks=int(rng.integers(1, thread_limit + 1)),
        reduction_tasks=int(rng.integers(1, thread_limit + 1)),
        blocks=blocks,
        chunk=int(rng.integers(1, workload.T + 1)),
        packs_chunk_weights=packs_chunk_weights,
        packs_step_weights=packs_step_weights,
        own_weights=own_weights or unit_partitions > 1,
        keeps_totals=keeps_totals or row_partitions > 1,
    )


def clear_plans():
    plan.get_layer_plan.cache_clear()
    compiled_loop._get_cached_pass.cache_clear()


@contextlib.contextmanager
def forced_planning(config, rng):
    real_schedule, real_span = plan.choose_schedule, plan.choose_span
    schedule_seed = int(rng.integers(1 << 30))
    choose_random_schedule = functools.partial(draw_schedule, schedule_seed)

    def choose_concurrency(workload, topology, thread_limit):
        is_forced = config.schedule and thread_limit > 1 and schedule_seed % 3 > 0
        return is_forced or runs_directions_concurrently(workload, topology, thread_limit)

    topology = get_topology()._replace(cpu_count=config.threads, is_hybrid=schedule_seed % 2 == 1)
    with (
        mock.patch.object(plan, "choose_schedule", choose_random_schedule if config.schedule else real_schedule),
        mock.patch.object(plan, "get_topology", lambda: topology),
        mock.patch.object(layer_module, "get_topology", lambda: topology),
        mock.patch.object(layer_module, "runs_directions_concurrently", choose_concurrency),
        mock.patch.object(plan, "choose_span", (lambda *_: config.span) if config.span else real_span),
        mock.patch.object(memory, "_budget", 0 if config.recompute else memory.DEFAULT_BUDGET),
    ):
        clear_plans()
        try:
            yield
        finally:
            clear_plans()


def draw_weights(rng, cell, D, H, P, dtype, biases=(True, True)):
    columns, width = len(CELLS[cell].gates) * H, P or H
    shapes = (
        (D, columns),
        (width, columns),
        *((columns,) if is_present else None for is_present in biases),
        (H, P) if P else None,
    )
    return Weights._make(
        shape and (rng.uniform(-1, 1, shape) / np.sqrt(max(shape[0], 4))).astype(dtype) for shape in shapes
    )


def as_float64(values):
    return None if values is None else values.astype(np.float64)


class Layout:
    """Converts padded sequences to what the engine takes, and back."""

    def __init__(self, config, rng):
        N, T = config.N, config.T
        self.packed = config.rows == "packed" and N * T > 0
        self.lengths = None if config.rows == "full" else rng.integers(self.packed, T + 1, N)
        if self.packed:
            self.lengths = np.sort(self.lengths)[::-1]
            self.lengths[0] = T
        self.active = np.arange(T) < (np.full(N, T) if self.lengths is None else self.lengths)[:, None]
        self.mask = rng.random((N, T)) < 0.7 if config.mask and not self.packed else None
        self.options = (
            {"batch_sizes": self.active.sum(0)} if self.packed else {"lengths": self.lengths, "mask": self.mask}
        )
        if self.mask is not None:
            self.active &= self.mask

    def to_engine(self, padded):
        if padded is None:
            return None
        if self.packed:
            return padded.swapaxes(0, 1)[self.active.T][None]
        return np.where(self.active[..., None], padded, padded.dtype.type(np.nan))

    def to_padded(self, values):
        if values is None or not self.packed:
            return values
        padded = np.zeros((*self.active.shape, values.shape[2]), values.dtype)
        padded.swapaxes(0, 1)[self.active.T] = values[0]
        return padded


def run_configuration(config, **extra_options):
    """Return the engine's results as a dict by name, and a function that gives the reference's."""
    rng = np.random.default_rng(config.seed)
    N, T, D, H, dtype, directions = config.N, config.T, config.D, config.H, config.dtype, config.directions
    P, slots, has_c = config.P or H, config.layers * directions, "lstm" in config.cell
    is_single_layer = slots == 1
    reverse = config.reverse and is_single_layer

    def draw_normal(*shape, probability=1.0):
        return rng.standard_normal(shape).astype(dtype) if rng.random() < probability else None

    biases = rng.random(2) < 0.8
    weights = [
        [
            draw_weights(rng, config.cell, directions * P if k else D, H, config.P, dtype, biases)
            for _ in range(directions)
        ]
        for k in range(config.layers)
    ]
    x, dy = draw_normal(N, T, D), draw_normal(N, T, directions * P, probability=not config.last_only)
    h0, c0 = (
        draw_normal(slots, N, P, probability=0.8 * (not config.from_zero)),
        draw_normal(slots, N, H, probability=0.8 * has_c),
    )
    dh, dc = (
        draw_normal(slots, N, P, probability=0.8 + config.last_only),
        draw_normal(slots, N, H, probability=0.8 * has_c),
    )
    resets = rng.random((N, T)) < 0.2 if config.resets else None
    masks = (rng.random((slots, N, P)) < 0.7).astype(dtype) * 1.25 if config.recurrent_dropout else None
    layout = Layout(config, rng)
    need_dx, need_state = rng.random(2) < 0.8

    def prepare_state(states):
        return apply_random_layout(rng, states[0] if is_single_layer and states is not None else states)

    options = Options(
        last_only=config.last_only,
        reverse=reverse,
        resets=resets,
        time_first=bool(rng.integers(2)),
        dropout=config.dropout,
        seed=config.seed,
        recurrent_masks=prepare_state(masks),
        threads=config.threads,
        keep_input=config.seed % 2 == 1,
        **layout.options,
        **extra_options,
    )
    with (
        guarded_memory() as guards,
        forced_planning(config, rng),
    ):

        def allocate_gradient(weight):
            return (
                None
                if weight is None or rng.random() < 0.1
                else allocate_in_random_layout(rng, guards, weight.shape, dtype)
            )

        strided_weights = [
            [Weights._make(apply_random_layout(rng, w) for w in direction) for direction in layer] for layer in weights
        ]
        targets = [Weights._make(map(allocate_gradient, direction)) for layer in weights for direction in layer]
        inputs = apply_random_layout(rng, layout.to_engine(x)), prepare_state(h0), prepare_state(c0)
        make_plan = functools.partial(
            ExecutionPlan, CELLS[config.cell], strided_weights[0][0] if is_single_layer else strided_weights, inputs[0]
        )
        engine = Pass()
        y, h, c = engine.forward(make_plan(options), *inputs)
        without_tape = Pass().forward(make_plan(options._replace(keep_tape=False)), *inputs)
        for inferred, trained in zip(without_tape, (y, h, c), strict=True):
            np.testing.assert_array_equal(inferred, trained)
        dx, dh0, dc0 = engine.backward(
            apply_random_layout(rng, layout.to_engine(dy)),
            prepare_state(dh),
            prepare_state(dc),
            targets[0] if is_single_layer else targets,
            need_dx,
            need_state,
        )

    actual = {"y": layout.to_padded(y), "dx": layout.to_padded(dx)}
    for name, state in {"h": h, "c": c, "dh0": dh0, "dc0": dc0}.items():
        actual[name] = state[None] if is_single_layer and state is not None else state
    for name, is_requested in {"y": not config.last_only, "dx": need_dx, "dh0": need_state, "dc0": need_state}.items():
        if not is_requested:
            assert actual.pop(name) is None
    for slot, direction in enumerate(targets):
        actual |= {
            f"d{name}[{slot}]": gradient for name, gradient in direction._asdict().items() if gradient is not None
        }
    return actual, functools.partial(
        compute_reference_results, config, weights, layout, reverse, resets, masks, (x, h0, c0, dy, dh, dc)
    )


def compute_dropout_mask(config, layout, layer):
    ones = layout.to_engine(np.ones((config.N, config.T, config.directions * (config.P or config.H)), config.dtype))
    apply_hashed_dropout[config.dtype](ones, *ones.shape, 0, config.seed, layer, config.dropout)
    return np.where(np.nan_to_num(layout.to_padded(ones)) > 0, 1 / (1 - config.dropout), 0)


def compute_reference_results(config, weights, layout, reverse, resets, masks, arrays, convert=as_float64):
    x, h0, c0, dy, dh, dc = map(convert, arrays)
    y, h, c, tape = stack.forward(
        config.cell.removeprefix("projected_"),
        [[ReferenceWeights._make(map(convert, direction)) for direction in layer] for layer in weights],
        x,
        h0,
        c0,
        reverse=reverse,
        lengths=layout.lengths,
        resets=resets,
        mask=layout.mask,
        dropout_masks=[compute_dropout_mask(config, layout, k) for k in range(1, config.layers)],
        recurrent_masks=as_float64(masks),
    )
    dx, dweights, dh0, dc0 = stack.backward(tape, dy, dh, dc)
    expected = {"y": y, "h": h, "c": c, "dx": dx, "dh0": dh0, "dc0": dc0}
    for slot, direction in enumerate(direction for layer in dweights for direction in layer):
        expected |= {f"d{name}[{slot}]": gradient for name, gradient in direction._asdict().items()}
    return expected


def check_configuration(config):
    """Fail on a wrong result. Return False if some array is too ill-conditioned to compare."""
    actual, reference = run_configuration(config)
    expected = reference()

    def compare_result(name, values):
        assert values is None or values.dtype == config.dtype
        label = f"{name} of {config}"
        return assert_close_if_conditioned(values, expected[name], label, lambda perturb: reference(perturb)[name])

    are_conditioned = [compare_result(name, values) for name, values in actual.items()]
    return all(are_conditioned)


def main(count, first_seed=0):
    outcomes = collections.Counter()
    for seed in range(first_seed, first_seed + count):
        try:
            outcomes["passed" if check_configuration(draw_configuration(seed)) else "ill-conditioned"] += 1
        except AssertionError as error:
            outcomes["failed"] += 1
            print(error)
    print(f"{TILE.name}:", ", ".join(f"{outcomes[name]} {name}" for name in ("passed", "failed", "ill-conditioned")))
    return outcomes["failed"] > 0


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
