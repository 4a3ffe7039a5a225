"""Recurrent layers with seeded random weights."""

import functools

import numpy as np

from fastrnn.layers import TimeGRU, TimeLSTM, TimeRNN

# By the reference's name for the cell: the layer and its number of gates.
LAYERS = {
    "rnn_tanh": (TimeRNN, 1),
    "rnn_relu": (functools.partial(TimeRNN, nonlinearity="relu"), 1),
    "lstm": (TimeLSTM, 4),
    "gru": (TimeGRU, 3),
    "gru_reset_after": (functools.partial(TimeGRU, reset_after=True), 3),
}


def make_random_layer(kind, D, H, dtype=np.float32, seed=0, **options):
    layer, gates = LAYERS[kind]
    rng, bias_shape = np.random.default_rng(seed), (2, gates * H) if kind == "gru_reset_after" else (gates * H,)
    shapes = (D, gates * H), (H, gates * H), bias_shape
    return layer(*((rng.uniform(-1, 1, shape) / np.sqrt(H)).astype(dtype) for shape in shapes), **options)


def run_training_pass(layer, N, T, seed=0):
    """The output and every gradient of one pass on seeded data."""
    rng, (D, H) = np.random.default_rng(seed), (len(weight) for weight in layer.params[:2])
    hs = layer.forward(rng.standard_normal((N, T, D), np.float32))
    return [
        hs,
        layer.backward(rng.standard_normal((N, T, H), np.float32)),
        *(gradient.copy() for gradient in layer.grads),
    ]
