"""The examples in the README, the manual and the docstrings run, and their link targets exist."""

import doctest
import importlib
import pkgutil
import re

import pytest

import fastrnn
from tests import processes

PAGES = [processes.ROOT / "README.md", *sorted((processes.ROOT / "docs").glob("*.md"))]
EXAMPLES = {
    page: re.findall(r"^```python\n(.*?)^```", page.read_text("utf-8"), re.DOTALL | re.MULTILINE) for page in PAGES
}


@pytest.mark.parametrize("page", [page for page in PAGES if EXAMPLES[page]], ids=lambda page: page.name)
def test_a_pages_examples_run_in_order(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert processes.run("\n".join([*EXAMPLES[page], "print('reached the end')"])).endswith("reached the end\n")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_relative_link_targets_exist(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text("utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_docstring_examples_pass(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = [module.name for module in pkgutil.walk_packages(fastrnn.__path__, "fastrnn.")]
    results = [doctest.testmod(importlib.import_module(name)) for name in names if name != "fastrnn.__main__"]
    assert sum(result.attempted for result in results) > 0
    assert sum(result.failed for result in results) == 0
