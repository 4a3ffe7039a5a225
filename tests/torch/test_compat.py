"""A PyTorch release may lack any private name. Results must stay right without it."""

import re
import sys
from pathlib import Path

import pytest

import fastrnn.torch
from tests import processes
from tests.torch.module_pairs import assert_same, make_module_pair, pop_call_paths, randn

PACKAGE = Path(fastrnn.torch.__file__).parent
RESOLVED_NAMES = re.findall(r'_resolve_(optional|required)\(\s*"([\w.:]+)"', (PACKAGE / "compat.py").read_text())

# PyTorch needs these names itself, so each is hidden only while fastrnn.torch is imported anew.
SCRIPT = """
    import importlib, os, pkgutil, sys, torch
    from unittest import mock
    from torch.utils.checkpoint import checkpoint
    from tests.torch.module_pairs import assert_same, randn, append_gradients

    resolve_name = pkgutil.resolve_name
    for hidden in os.environ["HIDDEN"].split():
        for name in [name for name in sys.modules if name.startswith("fastrnn.torch")]:
            del sys.modules[name]
        with mock.patch.object(pkgutil, "resolve_name", lambda name: resolve_name(name + "_absent" * (name == hidden))):
            library = importlib.import_module("fastrnn.torch")
        for kind, x in ("LSTM", randn(64, 64, 3)), ("GRUCell", randn(2, 3)):
            module, reference = (getattr(source, kind)(3, 16).double() for source in (library, torch.nn))
            for step in range(3):
                weight = next(module.parameters())
                weight.data = torch.randn_like(weight)
                reference.load_state_dict(module.state_dict())
                for result in module(x), module(x), checkpoint(module, x, use_reentrant=False):
                    assert_same(append_gradients(result, module, x), append_gradients(reference(x), reference, x))
        print(*library.call_counts(), sep=",")
"""


def test_each_private_name_may_be_missing():
    assert len(RESOLVED_NAMES) > 15
    actual = processes.run(SCRIPT, HIDDEN=" ".join(name for _, name in RESOLVED_NAMES)).splitlines()
    expected = [
        "engine" if kind == "optional" else f"missing {name.replace(':', '.')}" for kind, name in RESOLVED_NAMES
    ]
    assert actual == expected


def test_no_other_module_uses_a_private_name():
    pattern = re.compile(r"\b(torch|module|tensor|weight|storage|ctx|x)\._[a-zA-Z]|from torch\S* import .*\b_\w")
    sources = [path for path in PACKAGE.parent.rglob("*.py") if path != PACKAGE / "compat.py"]
    assert [path.name for path in sources if pattern.search(path.read_text(encoding="utf-8"))] == []


@pytest.mark.parametrize("name", ["_flat_weights", "_flat_weights_names"])
def test_a_private_attribute_of_a_module_may_be_missing(name):
    (fastrnn_module, torch_module), x = make_module_pair("GRU", 3, 5), randn(4, 2, 3)
    del fastrnn_module.__dict__[name]
    assert_same(fastrnn_module(x), torch_module(x))
    assert pop_call_paths() == {"engine"}


def test_calls_go_to_pytorch_if_numba_lacks_a_name(monkeypatch):
    monkeypatch.setattr(sys.modules["fastrnn.codegen.compat"], "MISSING_NAMES", ["numba.core.cgutils"])
    (fastrnn_module, torch_module), x = make_module_pair("GRU", 3, 5), randn(4, 2, 3)
    assert_same(fastrnn_module(x), torch_module(x), tolerance=0)
    assert pop_call_paths() == {"missing numba.core.cgutils"}
