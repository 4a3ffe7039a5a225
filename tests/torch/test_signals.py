"""Python discards an exception that is raised in a finalizer, so fastrnn must run no Python code in one."""

import re
import signal
import sys
from pathlib import Path

import pytest
import torch

import fastrnn.torch
from tests import processes

SCRIPT = """
    import random, signal, sys, torch, fastrnn.torch
    from torch import nn

    discarded = []
    sys.unraisablehook = discarded.append
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    embedding, output, tokens = nn.Embedding(50, 8), nn.Linear(32, 2), torch.randint(50, (64, 32))

    def train_step():
        lstm = fastrnn.torch.LSTM(8, 32)  # a new one, so that modules are freed too
        for _ in range(3):
            output(lstm(embedding(tokens))[0]).sum().backward()

    train_step()
    random.seed(0)
    stop_count = 0
    for _ in range(200):
        torch.set_grad_enabled(True)  # an interrupt can leave PyTorch's own no_grad in effect
        try:
            signal.setitimer(signal.ITIMER_REAL, random.uniform(0.001, 0.02))
            while not discarded:
                train_step()
        except KeyboardInterrupt:
            stop_count += 1
    print(stop_count, [(item.exc_type, item.object) for item in discarded])
"""


@pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="needs an interval timer")
def test_every_keyboard_interrupt_stops_a_training_loop():
    assert processes.run(SCRIPT).strip() == "200 []"


@pytest.mark.parametrize("options", [{}, {"num_layers": 2, "dropout": 0.5}, {"bidirectional": True}])
def test_a_pass_leaves_no_suspended_generator(options):
    """Closing one, as after `any` or `all` returns early, runs Python code in a finalizer."""
    closed = []

    def trace(frame, event, argument):
        if event == "exception" and argument[0] is GeneratorExit and "fastrnn" in frame.f_globals["__name__"]:
            closed.append(frame.f_code.co_qualname)
        return trace

    def run():
        module = fastrnn.torch.GRU(3, 5, **options).requires_grad_(False)
        for T in 4, 30_000:
            module(torch.ones(T, 8, 3, requires_grad=True))[0].sum().backward()

    run()  # compiles
    previous = sys.gettrace()
    sys.settrace(trace)
    try:
        run()
    finally:
        sys.settrace(previous)
    assert closed == []


def test_the_package_defines_no_finalizer():
    pattern = re.compile(r"def __del__|weakref\.finalize|Weak(Key|Value)Dictionary|WeakSet")
    sources = Path(fastrnn.__file__).parent.rglob("*.py")
    assert [path.name for path in sources if pattern.search(path.read_text(encoding="utf-8"))] == []
