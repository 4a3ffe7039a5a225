import io
import os
import pickle
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

from fastrnn.files import replace_file
from fastrnn.many_to_one import SimpleRnn, SimpleRnngen
from fastrnn.saving import load_params, save_params
from tests import processes


@pytest.fixture(autouse=True)
def use_empty_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.random.seed(0)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_round_trip_is_exact_under_the_default_name(dtype):
    model, other = SimpleRnn(2, 3, 2, dtype=dtype), SimpleRnngen(2, 3, 2, dtype=dtype)
    model.save_params()
    other.load_params("SimpleRnn.pkl")
    assert os.listdir() == ["SimpleRnn.pkl"]
    np.testing.assert_equal(other.layers[0].params + other.layers[1].params, model.params)


@pytest.mark.parametrize("protocol", [3, 4, 5])
def test_float16_pickles_load(protocol):
    saved = [np.float16(np.random.randn(2, 3)), np.float16(np.random.randn(3, 2)).T, np.ones(4, ">f2")]
    Path("old.pkl").write_bytes(pickle.dumps(saved, protocol))
    params = [np.zeros(array.shape, np.float32) for array in saved]
    load_params(params, "old.pkl")
    np.testing.assert_equal(params, saved)


class MkdirPayload:
    def __reduce__(self):
        return os.mkdir, ("ran",)


def make_archive(*arrays, **members):
    np.savez(file := io.BytesIO(), *arrays, **members)
    return file.getvalue()


ONES = np.ones(3)
VALID_ARCHIVE = make_archive(ONES, ONES, fastrnn_params=1)
INVALID_FILES = {
    "empty": b"",
    "text": b"date,value\n",
    "truncated": VALID_ARCHIVE[:-30],
    "changed value": VALID_ARCHIVE.replace(ONES.tobytes(), (2 * ONES).tobytes()),
    "newer": make_archive(ONES, ONES, fastrnn_params=2),
    "other archive": make_archive(ONES, ONES),
    "too few": make_archive(ONES, fastrnn_params=1),
    "other shape": make_archive(ONES, np.ones(1), fastrnn_params=1),
    "too large": make_archive(ONES, 1e300 * ONES, fastrnn_params=1),
    "strings": make_archive(ONES, ONES.astype(str), fastrnn_params=1),
    "code": pickle.dumps([ONES, MkdirPayload()]),
    "objects": pickle.dumps([ONES, ONES.astype(object)]),
    "dictionary": pickle.dumps({"W": ONES}),
    "overflowed": pickle.dumps([ONES, np.float16(np.inf * ONES)]),
    "truncated pickle": pickle.dumps([ONES, -ONES])[:-20],
}


@pytest.mark.parametrize("kind", INVALID_FILES)
def test_an_invalid_file_is_rejected_by_name_and_changes_nothing(kind):
    Path("model.pkl").write_bytes(INVALID_FILES[kind])
    params = list(np.zeros((2, 3), np.float32))
    with pytest.raises(ValueError, match=r"^model\.pkl "):
        load_params(params, "model.pkl")
    assert not np.any(params)
    assert os.listdir() == ["model.pkl"]


def test_an_interrupted_write_keeps_the_old_file():
    Path("file").write_bytes(b"old")
    with pytest.raises(KeyboardInterrupt), replace_file("file") as file:
        file.write(b"new")
        raise KeyboardInterrupt
    assert (os.listdir(), Path("file").read_bytes()) == (["file"], b"old")


@pytest.mark.skipif(os.name != "posix", reason="needs POSIX permissions")
@pytest.mark.parametrize("has_o_tmpfile", [True, False])
def test_replace_file_respects_links_permissions_and_umask(has_o_tmpfile, monkeypatch):
    if not has_o_tmpfile:
        monkeypatch.delattr(os, "O_TMPFILE", raising=False)
    Path("file").touch(0o600)
    Path("link").symlink_to("file")
    previous_umask = os.umask(0o027)
    try:
        for name in "link", "new":
            with replace_file(name) as file:
                file.write(b"new")
    finally:
        os.umask(previous_umask)
    assert Path("link").is_symlink() and Path("file").read_bytes() == b"new"
    assert [os.stat(name).st_mode & 0o777 for name in ("file", "new")] == [0o600, 0o640]


def test_a_missing_directory_is_reported_with_the_callers_path():
    with pytest.raises(FileNotFoundError, match="absent/model"):
        save_params([ONES], "absent/model")


def test_a_file_of_format_version_1_loads():
    values = np.arange(6).reshape(2, 3)
    expected = [np.float32(values) / 7, (values / 7).T, np.zeros(0, np.float32)]
    params = [np.zeros_like(array) for array in expected]
    load_params(params, processes.ROOT / "tests" / "data" / "params_version_1.npz")
    np.testing.assert_equal(params, expected)


@pytest.mark.parametrize("array", [np.nan * ONES, -np.inf * ONES, ONES.astype(object), ONES.astype(str), [[1], []]])
def test_params_that_are_not_finite_numbers_do_not_replace_a_file(array):
    Path("model.pkl").write_bytes(VALID_ARCHIVE)
    with pytest.raises((ValueError, TypeError), match=r"^params\[1\] "):
        save_params([ONES, array], "model.pkl")
    assert (os.listdir(), Path("model.pkl").read_bytes()) == (["model.pkl"], VALID_ARCHIVE)


def start_paused_writer(has_o_tmpfile, pause_in):
    """A process that writes "file", and pauses in the `replace_file` block or in its copy to a temporary path."""
    return processes.start(f"""
        import os, shutil, time
        from fastrnn.files import replace_file

        def pause(*arguments):
            print("paused", flush=True)
            time.sleep(600)

        if not {has_o_tmpfile}:
            vars(os).pop("O_TMPFILE", None)
        shutil.copyfileobj = pause
        with replace_file("file") as file:
            file.write(bytes(100_000))
            if {pause_in == "block"}:
                pause()
    """)


def write_in_new_process():
    processes.run("from fastrnn.files import replace_file\nwith replace_file('other'): pass")


@pytest.mark.parametrize("has_o_tmpfile", [True, False])
@pytest.mark.parametrize("method", ["terminate", "kill"])
def test_a_killed_writer_leaves_no_file(method, has_o_tmpfile):
    Path("file").write_bytes(b"old")
    with start_paused_writer(has_o_tmpfile, pause_in="block") as writer:
        assert writer.stdout.readline() == "paused\n"
        getattr(writer, method)()
    assert (os.listdir(), Path("file").read_bytes()) == (["file"], b"old")


def test_the_next_writer_removes_temporary_files_only_of_dead_processes():
    with start_paused_writer(has_o_tmpfile=False, pause_in="copy") as writer:
        try:
            assert writer.stdout.readline() == "paused\n"
            temporary_files = set(os.listdir())
            write_in_new_process()
            assert temporary_files and set(os.listdir()) == temporary_files | {"other"}
        finally:
            writer.kill()
    write_in_new_process()
    assert os.listdir() == ["other"]


def test_replace_file_works_where_links_are_not_permitted(monkeypatch):
    monkeypatch.setattr(os, "link", mock.Mock(side_effect=PermissionError))
    with replace_file("file") as file:
        file.write(b"new")
    assert (os.listdir(), Path("file").read_bytes()) == (["file"], b"new")
