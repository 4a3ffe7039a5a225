"""Random steps through `fastrnn.scan_vjp`, checked against PyTorch's autograd on the plain loop in float64.

`python -m tests.scan.random_graphs COUNT` checks many of them.
"""

import dataclasses
import sys
from types import SimpleNamespace

import numpy as np
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import fastrnn
from fastrnn.codegen.target import TILE
from reference.scan import scan as reference_scan
from tests.compare import assert_close
from tests.configurations import apply_random_layout, forced_planning
from tests.guards import guarded_memory

COMMON = ("tanh", "exp", "log", "log1p", "expm1", "sqrt", "abs", "where", "maximum", "minimum", "clip", "logaddexp")
NUMPY = SimpleNamespace(**{name: getattr(np, name) for name in (*COMMON, "concatenate", "amax")}, constant=np.asarray)
TORCH = SimpleNamespace(
    **{name: getattr(torch, name) for name in (*COMMON, "concatenate", "amax")}, constant=torch.tensor
)

# Each keeps values of order 1 within its domain, and away from ties.
UNARY = [
    lambda xp, a: xp.tanh(a),
    lambda xp, a: 1 / (1 + xp.exp(-a)),
    lambda xp, a: xp.log(1 + xp.exp(a)),
    lambda xp, a: xp.exp(-a * a),
    lambda xp, a: xp.log(a * a + 0.7),
    lambda xp, a: xp.log1p(a**2),
    lambda xp, a: xp.expm1(xp.tanh(a)),
    lambda xp, a: xp.sqrt(a * a + 0.3),
    lambda xp, a: xp.abs(a - 0.123),
    lambda xp, a: xp.clip(a, -0.37, 0.61),
    lambda xp, a: (a * a + 1) ** -0.75,
    lambda xp, a: 1 - a,
    lambda xp, a: a.sum(1, keepdims=True) * 0.2,
    lambda xp, a: a - a.mean(1, keepdims=True),
    lambda xp, a: a / xp.sqrt((a * a).mean(1, keepdims=True) + 0.5),
    lambda xp, a: xp.exp(a - xp.amax(a, 1, keepdims=True)),
]
BINARY = [
    lambda xp, a, b: a + b,
    lambda xp, a, b: a + b,
    lambda xp, a, b: a - b,
    lambda xp, a, b: a * b,
    lambda xp, a, b: a / (b * b + 2),
    lambda xp, a, b: xp.maximum(a, b + 0.0317),
    lambda xp, a, b: xp.minimum(a, b - 0.0713),
    lambda xp, a, b: xp.where(a > 0.291, b, -a),
    lambda xp, a, b: xp.logaddexp(a, b),
    lambda xp, a, b: (a * a + 1.5) ** xp.tanh(b),
]


@dataclasses.dataclass
class Case:
    seed: int
    operations: list[tuple[str, int]]  # a kind, and the seed of its choices
    state_count: int
    input_count: int
    output_count: int
    N: int
    T: int
    is_float32: bool = False
    reverse: bool = False
    batch_first: bool = False
    has_lengths: bool = False
    has_resets: bool = False
    has_mask: bool = False
    last_only: bool = False
    threads: int = 1
    span: int = 0
    recompute: bool = False


KINDS = ("unary", "binary", "binary", "product", "affine", "affine", "slice", "concatenate", "parameter")
CASES = st.builds(
    Case,
    seed=st.integers(0, 2**32),
    operations=st.lists(st.tuples(st.sampled_from(KINDS), st.integers(0, 2**16)), min_size=1, max_size=14),
    state_count=st.integers(1, 3),
    input_count=st.integers(0, 2),
    output_count=st.integers(0, 2),
    N=st.integers(1, 14),
    T=st.integers(1, 7),
    threads=st.integers(1, 3),
    span=st.integers(0, 3),
    **dict.fromkeys(
        ("is_float32", "reverse", "batch_first", "has_lengths", "has_resets", "has_mask", "last_only", "recompute"),
        st.booleans(),
    ),
)


def make_generator(seed):
    """A step that names `default_rng` is not compiled, even with a fixed seed."""
    return np.random.Generator(np.random.PCG64(seed))


class RandomStep:
    """The same step for either library. Its first call, on plain arrays, draws the parameters."""

    def __init__(self, case, widths, dtype):
        self.case, self.widths, self.dtype, self.params = case, widths, dtype, []

    def __call__(self, xp, params, carry, x):
        values, used_params = [*x, *carry], []

        def take_param(rng, *shape):
            if params is None:
                self.params.append(
                    (rng.spawn(1)[0].uniform(-1, 1, shape) / np.sqrt(shape[0] if shape else 1)).astype(self.dtype)
                )
            used_params.append((self.params if params is None else params)[len(used_params)])
            return used_params[-1]

        def choose_value(rng, width=None):
            """A recent value is the likeliest. One of another width goes through a product."""
            value = values[-1 - min(int(rng.geometric(0.4)) - 1, len(values) - 1)]
            same_width = [other for other in values if other.shape[1] == width]
            if width in (None, value.shape[1]):
                return value
            return (
                same_width[rng.integers(len(same_width))]
                if same_width and rng.random() < 0.7
                else multiply(rng, value, width)
            )

        def multiply(rng, a, width):
            K, form = a.shape[1], rng.integers(5)
            if form == 0:
                return a @ take_param(rng, width, K).T
            if form == 1:
                return a @ xp.tanh(take_param(rng, K + 1, width)[1:])
            shared = [param for param in used_params if tuple(param.shape) == (K, width)]
            return a @ (shared[0] if shared and form == 2 else take_param(rng, K, width))

        for kind, seed in self.case.operations:
            rng = make_generator([self.case.seed, seed])
            a, width = choose_value(rng), int(rng.choice(self.widths))
            if kind == "unary":
                values.append(UNARY[rng.integers(len(UNARY))](xp, a))
            elif kind == "binary":
                b = choose_value(rng, 1 if rng.random() < 0.15 else a.shape[1])
                values.append(BINARY[rng.integers(len(BINARY))](xp, a, b))
            elif kind == "product":
                values.append(multiply(rng, a, width))
            elif kind == "affine":
                b = choose_value(rng)
                for _ in range(rng.integers(1, 3)):
                    values.append(xp.tanh(multiply(rng, a, width) + multiply(rng, b, width) + take_param(rng, width)))
            elif kind == "slice":
                for _ in range(2):
                    start = int(rng.integers(a.shape[1]))
                    values.append(a[:, start : start + width])
            elif kind == "concatenate":
                values.append(xp.concatenate([a, choose_value(rng)], 1))
            else:
                shape = [(), (a.shape[1],), (1, a.shape[1]), (self.case.N, a.shape[1]), (self.case.N, 1)][
                    rng.integers(5)
                ]
                param = take_param(rng, *shape) if rng.random() < 0.8 else xp.constant(rng.random(shape, self.dtype))
                values.append(BINARY[rng.integers(5)](xp, a, xp.exp(param) if rng.random() < 0.3 else param))

        rng = make_generator(self.case.seed)
        next_carry = [choose_value(rng, state.shape[1]) for state in carry]
        values += [xp.tanh(state) if rng.random() < 0.5 else state for state in next_carry]
        return tuple(values[-len(carry) :]), tuple(choose_value(rng) for _ in range(self.case.output_count))


def check_case(case):
    rng, dtype = np.random.default_rng(case.seed), np.dtype(np.float32 if case.is_float32 else np.float64)
    lanes, N, T = TILE.vector_bytes // dtype.itemsize, case.N, case.T
    widths = rng.choice([1, 3, lanes - 1, lanes, lanes + 1, 2 * lanes, TILE.vectors * lanes + 1], 2)

    def draw_array(*shape):
        return rng.standard_normal(shape).astype(dtype)

    carry = tuple(draw_array(N, rng.choice(widths)) for _ in range(case.state_count))
    xs = tuple(draw_array(T, N, rng.choice(widths)) for _ in range(case.input_count))
    step = RandomStep(case, widths, dtype)
    step(NUMPY, None, carry, tuple(x[0] for x in xs))
    lengths = rng.integers(0, T + 1, N) if case.has_lengths else None
    resets = rng.random((T, N)) < 0.25 if case.has_resets else None
    mask = rng.random((T, N)) < 0.7 if case.has_mask else None
    options = {"length": T, "reverse": case.reverse, "lengths": lengths, "last_only": case.last_only}

    leaves = [
        [torch.tensor(a, dtype=torch.float64, requires_grad=True) for a in group] for group in (step.params, carry, xs)
    ]
    results = reference_scan(
        lambda *arguments: step(TORCH, *arguments), *leaves, resets=resets, mask=mask, library=torch, **options
    )
    seeds = [[draw_array(*result.shape) if rng.random() < 0.8 else None for result in group] for group in results]
    pairs = [pair for groups in zip(results, seeds, strict=True) for pair in zip(*groups, strict=True)]
    sources = [leaf for group in leaves for leaf in group]
    loss = (
        sum((result * torch.tensor(seed)).sum() for result, seed in pairs if seed is not None) + 0 * sources[-1].sum()
    )
    expected = [*results[0], *results[1], *torch.autograd.grad(loss, sources, materialize_grads=True)]

    def swap_axes(sequences, applies=True):
        return tuple(a.swapaxes(0, 1) if applies and case.batch_first and a is not None else a for a in sequences)

    is_read = (np.arange(T)[:, None] < (T if lengths is None else lengths)) & (True if mask is None else mask)
    inputs = swap_axes([np.where(is_read[..., None], x, dtype.type(np.nan)) for x in xs])
    arguments = [
        tuple(apply_random_layout(rng, a) if a.ndim else a for a in group) for group in (step.params, carry, inputs)
    ]
    options |= {"batch_first": case.batch_first, "resets": swap_axes([resets])[0], "threads": case.threads}
    options["mask"] = swap_axes([mask])[0]
    planning = SimpleNamespace(threads=case.threads, span=case.span, recompute=case.recompute, schedule=True)
    with guarded_memory(), forced_planning(planning, rng):
        inferred = fastrnn.scan(lambda *arguments: step(NUMPY, *arguments), *arguments, strict=True, **options)
        (final, ys), vjp = fastrnn.scan_vjp(lambda *arguments: step(NUMPY, *arguments), *arguments, **options)
        dparams, dcarry, dxs = vjp(seeds[0], swap_axes(seeds[1], not case.last_only))
    actual = [*final, *swap_axes(ys, not case.last_only), *dparams, *dcarry, *swap_axes(dxs)]
    actual += [*inferred[0], *swap_axes(inferred[1], not case.last_only)]
    expected += [*results[0], *results[1]]

    # Any terms of a random graph may cancel, so errors scale with the largest value of the pass, not of each result.
    scale = max(1, *(float(value.detach().abs().max()) for value in expected))
    for index, (result, reference) in enumerate(zip(actual, expected, strict=True)):
        assert (result.dtype, result.shape) == (dtype, tuple(reference.shape))
        assert_close(np.append(result, dtype.type(scale)), np.append(reference.detach(), scale), f"array {index}")


def check_random_cases(count, **options):
    configure = settings(
        max_examples=count, deadline=None, database=None, suppress_health_check=list(HealthCheck), **options
    )
    configure(given(CASES)(check_case))()


if __name__ == "__main__":
    check_random_cases(int(sys.argv[1]))
    print(f"{TILE.name}: {sys.argv[1]} passed")
