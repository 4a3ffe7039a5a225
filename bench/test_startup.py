"""A new process, to the end of its first training step on the sine workload."""

import tempfile

import pytest

from bench.runner import Implementation
from tests import processes

FASTRNN = """
    import numpy as np
    from fastrnn.layers import TimeLSTM
    from fastrnn.optimizers import SGD

    layer = TimeLSTM(*(np.random.randn(*shape).astype("f") / 10 for shape in ((1, 80), (20, 80), (80,))))
    layer.backward(layer.forward(np.random.randn(10, 50, 1)))
    SGD(0.01).update(layer.params, layer.grads)
    print(np.isfinite(layer.params[1]).all())
"""
# Updated by hand, since the first use of torch.optim imports much more.
PYTORCH = """
    import torch

    layer = torch.nn.LSTM(1, 20)
    layer(torch.randn(50, 10, 1))[0].square().sum().div(2).backward()
    for parameter in layer.parameters():
        parameter.data -= 0.01 * parameter.grad
    print(layer.weight_hh_l0.isfinite().all().item())
"""


def check(output):
    assert output == "True\n"


def with_empty_cache():
    with tempfile.TemporaryDirectory() as directory:
        return processes.run(FASTRNN, FASTRNN_CACHE_DIR=directory)


@pytest.mark.parametrize("cache", ["warm", "cold"])
def test_startup(run_benchmark, cache):
    pytest.importorskip("torch")
    subject = Implementation("fastrnn", with_empty_cache if cache == "cold" else lambda: processes.run(FASTRNN), check)
    run_benchmark(
        "startup", f"{cache} cache", [subject], [Implementation("torch.nn", lambda: processes.run(PYTORCH), check)]
    )
