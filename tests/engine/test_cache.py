"""Kernels give the right result in every state of the disk cache."""

import os
import runpy
import shutil
import sys
import threading
from pathlib import Path

import numpy as np
import pytest

from fastrnn.codegen import cache, cache_key, jit, target
from fastrnn.progress import DelayedNotice
from tests import processes

SOURCE = """
from fastrnn.codegen.jit import python_entry_point

@python_entry_point
def get_value() -> int:
    return {}
"""
FLOAT32 = np.dtype(np.float32)
posix_only = pytest.mark.skipif(os.name != "posix", reason="needs POSIX permissions and home directories")


@pytest.fixture
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("FASTRNN_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def build(tmp_path, cache_directory, monkeypatch):
    """Define a kernel again, as another process would. Return its result, and whether it was compiled."""
    compiled, translate = [], jit.translate
    monkeypatch.setattr(jit, "translate", lambda *arguments: compiled.append(True) or translate(*arguments))

    def build(expression=42, **namespace):
        compiled.clear()
        (tmp_path / "kernel.py").write_text(SOURCE.format(expression))
        kernel = runpy.run_path(str(tmp_path / "kernel.py"), namespace, run_name="kernel")["get_value"]
        return kernel[FLOAT32](), bool(compiled)

    return build


def test_the_second_use_loads_from_the_cache(build):
    assert [build(), build()] == [(42, True), (42, False)]


def test_changed_source_is_compiled_again(build, monkeypatch):
    assert [build(1), build(2)] == [(1, True), (2, True)]
    monkeypatch.setattr(cache_key, "_COMPILER_DIGEST", "another version")
    assert build(2) == (2, True)


def test_the_key_includes_the_l2_size(build, monkeypatch):
    build()
    monkeypatch.setattr(target, "L2_BYTES", 2 * target.L2_BYTES)
    assert build() == (42, True)


def make_global_reader(value):
    namespace = {"VALUE": value}
    exec("def read_value():\n    return VALUE", namespace)
    return jit.inline_function(namespace["read_value"])


def make_closure_reader(value):
    return jit.inline_function(lambda: value)


def make_module(value):
    module = type(sys)("settings")
    module.VALUE = value
    return module


@pytest.mark.parametrize(
    ("expression", "wrap"),
    [
        ("source", int),
        ("source[1]", lambda value: (0, value)),
        ("source.VALUE", make_module),
        ("source()", make_global_reader),
        ("source()", make_closure_reader),
    ],
    ids=["global", "tuple", "module attribute", "global of a helper", "closure of a helper"],
)
def test_the_key_includes_values_defined_outside_the_kernels_file(build, expression, wrap):
    results = [build(expression, source=wrap(value)) for value in (1, 2, 1)]
    assert results == [(1, True), (2, True), (1, False)]


def test_keys_are_distinct_and_independent_of_process_state():
    script = """
        import gc, os
        import numpy as np
        import fastrnn.layers, fastrnn.optimizers
        from fastrnn.codegen.jit import _Kernel
        from fastrnn.codegen.regions import get_region_kernel
        from fastrnn.graph.program import Instruction, Region

        FLOAT = np.dtype(np.float32)
        if os.environ["PYTHONHASHSEED"] == "1":
            layer = fastrnn.layers.TimeLSTM(*np.ones((2, 2, 8), "f"), np.ones(8, "f"))
            layer.backward(layer.forward(np.ones((2, 3, 2))))
        code = Instruction("load", (), False, 6), Instruction("tanh", (0,), False)
        get_region_kernel(Region(code, 99, (0,)), FLOAT)
        print(*sorted(kernel._compute_key(FLOAT) for kernel in gc.get_objects() if isinstance(kernel, _Kernel)))
    """
    keys, later_keys = (processes.run(script, PYTHONHASHSEED=seed).split() for seed in range(2))
    assert len(set(keys)) == len(keys) > 20
    assert set(keys) <= set(later_keys)


@pytest.mark.parametrize(
    "corrupt",
    [
        lambda _: b"",
        lambda contents: contents[: len(contents) // 2],
        lambda contents: contents[:200] + bytes([contents[200] ^ 1]) + contents[201:],
    ],
    ids=["empty", "truncated", "one bit"],
)
def test_a_corrupt_file_is_replaced(build, cache_directory, corrupt):
    build()
    (file,) = cache_directory.iterdir()
    file.write_bytes(corrupt(file.read_bytes()))
    assert [build(), build()] == [(42, True), (42, False)]


def test_swapped_files_are_detected(build, cache_directory):
    build(1), build(2)
    first, second = cache_directory.iterdir()
    contents = first.read_bytes(), second.read_bytes()
    second.write_bytes(contents[0]), first.write_bytes(contents[1])
    assert [build(1), build(2)] == [(1, True), (2, True)]


@posix_only
@pytest.mark.parametrize("mode", [0o664, 0o646], ids=oct)
def test_a_file_that_others_can_write_is_replaced(build, cache_directory, mode):
    build()
    next(cache_directory.iterdir()).chmod(mode)
    assert [build(), build()] == [(42, True), (42, False)]


@posix_only
@pytest.mark.parametrize("mode", [0o775, 0o757], ids=oct)
def test_a_directory_that_others_can_write_gets_a_private_subdirectory(cache_directory, mode):
    cache.write("key", b"untrusted")
    cache_directory.chmod(mode)
    assert cache.read("key") is None
    cache.write("key", b"code")
    assert cache.read("key") == b"code"
    cache.get_cache_directory().chmod(mode)
    assert cache.get_cache_directory() is cache.read("key") is None


@posix_only
def test_a_permissive_umask_gives_trusted_entries(cache_directory):
    previous_umask = os.umask(0)
    try:
        cache.write("key", b"code")
    finally:
        os.umask(previous_umask)
    assert (cache.get_cache_directory(), cache.read("key")) == (cache_directory, b"code")


def test_an_unwritable_directory_causes_recompilation(build, cache_directory):
    cache_directory.write_text("a file at the directory's path makes writes fail even for root")
    assert [build(), build()] == [(42, True), (42, True)]


def test_eviction_removes_the_least_recently_used_entries_and_no_other_file(cache_directory, monkeypatch):
    monkeypatch.setattr(cache, "MAX_CACHE_BYTES", 3500)
    for timestamp, key in enumerate("abc", 10**9):
        cache.write(key, bytes(1000))
        os.utime(cache._get_entry_path(key), (timestamp, timestamp))
    old_entry, unrelated = (cache_directory / name for name in (f"copy.copy.float32-{'0' * 20}.bin", "weights.bin"))
    for path in old_entry, unrelated:
        path.write_bytes(bytes(1000))
        os.utime(path, (10**8, 10**8))
    cache.read("a")
    cache.write("d", bytes(1000))
    assert [key for key in "abcd" if cache.read(key)] == ["a", "c", "d"]
    assert unrelated.exists() and not old_entry.exists()


@posix_only
def test_a_tilde_is_the_home_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("FASTRNN_CACHE_DIR", "~/kernels")
    assert cache.get_cache_directory() == tmp_path / "kernels"


@posix_only
@pytest.mark.parametrize("setting", ["", "~/kernels"])
def test_kernels_run_without_a_home_directory(build, tmp_path, monkeypatch, setting):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("FASTRNN_CACHE_DIR", setting)
    monkeypatch.delenv("HOME", raising=False)
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    monkeypatch.setattr("pwd.getpwuid", {}.__getitem__)
    assert build() == (42, True)
    assert os.listdir() == ["kernel.py"]


DROPOUT = """
    import numpy as np
    import fastrnn
    from fastrnn.kernels.dropout import apply_hashed_dropout
    values = np.ones((1, 1, 1000))
    apply_hashed_dropout[values.dtype](values, 1, 1, 1000, 0, 0, 0, 0.5)
    print(values.sum())
"""


def test_processes_that_compile_at_once_agree(cache_directory):
    outputs = {processes.finish(process) for process in [processes.start(DROPOUT) for _ in range(3)]}
    assert outputs == {processes.run(DROPOUT)}
    assert float(outputs.pop()) == pytest.approx(1000, rel=0.1)
    assert len(list(cache_directory.iterdir())) == 1


def test_an_import_from_a_zip_file_has_the_same_keys(cache_directory, tmp_path, monkeypatch):
    archive = shutil.make_archive(tmp_path / "package", "zip", processes.ROOT, "fastrnn")
    monkeypatch.chdir(tmp_path)
    result, location = processes.run(DROPOUT + "    print(fastrnn.__file__)", PYTHONPATH=archive).splitlines()
    assert Path(location).is_relative_to(archive)
    assert processes.run(DROPOUT).strip() == result
    assert len(list(cache_directory.iterdir())) == 1


@pytest.mark.parametrize("is_terminal", [True, False])
def test_the_notice_appears_once_when_the_total_time_reaches_the_delay(is_terminal, monkeypatch, capsys):
    monkeypatch.setattr("sys.stderr.isatty", lambda: is_terminal)
    monkeypatch.setattr("fastrnn.progress.monotonic", iter([0, 1000, 0, 0, 0, 0]).__next__)
    notice = DelayedNotice("compiling", delay_seconds=1000)
    with notice.measure():
        pass
    assert capsys.readouterr().err == ""
    for _ in range(2):
        with notice.measure():
            for thread in threading.enumerate():
                if isinstance(thread, threading.Timer):
                    thread.join()
    assert capsys.readouterr().err == "compiling\n" * is_terminal
