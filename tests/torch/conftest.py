import pytest
import torch

import fastrnn.torch
from fastrnn.codegen import target
from fastrnn.torch import backend, routing


@pytest.fixture(autouse=True)
def reset_global_state():
    torch.manual_seed(0)
    fastrnn.torch.call_counts(reset=True)
    yield
    fastrnn.torch.unpatch()


@pytest.fixture
def autocast_on_engine(monkeypatch):
    """On a CPU without bfloat16, run calls under autocast on the engine anyway, with float32 products."""
    if not target.HAS_BFLOAT16:
        options = backend.make_options
        monkeypatch.setattr(routing, "get_bfloat16_fallback_reason", lambda: None)
        monkeypatch.setattr(backend, "make_options", lambda *arguments: options(*arguments)._replace(bfloat16=False))


@pytest.fixture(params=["subclass", "patched"])
def library(request):
    if request.param == "patched":
        fastrnn.torch.patch()
        return torch.nn
    return fastrnn.torch
