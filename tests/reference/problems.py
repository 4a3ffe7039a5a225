"""Random inputs for the tests of the reference."""

import numpy as np

from reference.cells import CELLS, Weights

N, T, D, H = 4, 5, 3, 4
LENGTHS = np.array([5, 1, 3, 4])
# Each cell with the width of its h: the last one projects.
VARIANTS = [*((cell, H) for cell in CELLS), ("lstm", 2)]


def draw_weights(rng, cell, inputs=D, P=H, biases=("bx", "bh")):
    columns = CELLS[cell].gates * H
    shapes = {"Wx": (inputs, columns), "Wh": (P, columns)} | dict.fromkeys(biases, (columns,))
    if P != H:
        shapes["Wp"] = (H, P)
    return Weights(**{name: rng.normal(0, 0.5, shape) for name, shape in shapes.items()})


def draw_stack(rng, cell, P, depth, directions, biases=("bx", "bh")):
    """Return layers, the inputs (x, h0, c0) and the cotangents (dy, dh, dc)."""
    layers = [
        [draw_weights(rng, cell, P * directions if k else D, P, biases) for _ in range(directions)]
        for k in range(depth)
    ]
    h0, dh = rng.normal(size=(2, depth * directions, N, P))
    c0, dc = rng.normal(size=(2, depth * directions, N, H)) if CELLS[cell].has_c else (None, None)
    return layers, (rng.normal(size=(N, T, D)), h0, c0), (rng.normal(size=(N, T, P * directions)), dh, dc)


def estimate_gradient(compute_loss, array, step=1e-6):
    """Central differences of compute_loss() with respect to `array`, which it reads. Its error is about 1e-9."""
    gradient = np.zeros_like(array)
    for index in np.ndindex(array.shape):
        value = array[index]
        array[index] = value + step
        above = compute_loss()
        array[index] = value - step
        gradient[index] = (above - compute_loss()) / (2 * step)
        array[index] = value
    return gradient
