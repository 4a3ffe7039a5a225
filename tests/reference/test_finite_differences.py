import numpy as np
import pytest

from reference import stack
from tests.compare import assert_close
from tests.reference.problems import LENGTHS, VARIANTS, N, T, draw_stack, estimate_gradient


def check_gradients(cell, layers, inputs, cotangents, **options):
    def compute_loss():
        outputs = stack.forward(cell, layers, *inputs, **options)[:3]
        return sum(np.vdot(out, d) for out, d in zip(outputs, cotangents, strict=True) if d is not None)

    dx, dweights, dh0, dc0 = stack.backward(stack.forward(cell, layers, *inputs, **options)[3], *cotangents)
    checks = list(zip(("dx", "dh0", "dc0"), inputs, (dx, dh0, dc0), strict=True))
    for k, directions in enumerate(layers):
        for weights, gradients in zip(directions, dweights[k], strict=True):
            checks += zip((f"d{name}[{k}]" for name in weights._fields), weights, gradients, strict=True)
    for name, array, gradient in checks:
        assert_close(gradient, None if array is None else estimate_gradient(compute_loss, array), name, tolerance=1e-7)


@pytest.mark.parametrize("biases", [(), ("bx",), ("bh",)], ids=str)
@pytest.mark.parametrize(("cell", "P"), VARIANTS)
def test_single_layer_gradients_match_finite_differences(cell, P, biases):
    check_gradients(cell, *draw_stack(np.random.default_rng(0), cell, P, 1, 1, biases))


@pytest.mark.parametrize("has_mask", [False, True])
@pytest.mark.parametrize(("cell", "P"), VARIANTS)
def test_stack_gradients_match_with_every_option(cell, P, has_mask):
    rng = np.random.default_rng(1)
    check_gradients(
        cell,
        *draw_stack(rng, cell, P, 2, 2),
        lengths=np.array([T, 0, 3, 4]),
        resets=rng.random((N, T)) < 0.3,
        mask=rng.random((N, T)) < 0.7 if has_mask else None,
        dropout_masks=[(rng.random((N, T, 2 * P)) > 0.3) / 0.7],
        recurrent_masks=(rng.random((4, N, P)) > 0.3) / 0.7,
    )


def test_gradients_match_for_a_loss_on_only_the_final_state():
    layers, inputs, (_, dh, _) = draw_stack(np.random.default_rng(2), "lstm", 2, 2, 1)
    check_gradients("lstm", layers, inputs, (None, dh, None), lengths=LENGTHS)
