"""`python -m bench.compare`."""

import shutil

import pytest

from bench import compare

ARGUMENTS = ["COMMIT", "-k", "tiny-rnn", "--front-end", "numpy", "--turns", "2", "--threads", "1"]


def mock_commit(monkeypatch, patch):
    """Make the exported commit a copy of the working tree, with `patch` appended to its layers."""

    def export_package(commit, output_directory):
        shutil.copytree(compare.ROOT / "fastrnn", output_directory / "fastrnn")
        with (output_directory / "fastrnn" / "layers" / "__init__.py").open("a") as file:
            file.write(patch)

    monkeypatch.setattr(compare, "export_package", export_package)


def test_the_report_has_a_ratio_for_each_case_and_their_mean(monkeypatch, capsys):
    mock_commit(monkeypatch, "print('noise on stdout')")
    compare.main(ARGUMENTS)
    _, case, _, mean = map(str.split, capsys.readouterr().out.splitlines())
    assert case[:2] == ["tiny-rnn", "numpy"]
    assert mean == ["geometric", "mean", "numpy", case[-1]]


def test_a_wrong_result_is_not_timed(monkeypatch, capfd):
    mock_commit(monkeypatch, "forward = TimeRNN.forward; TimeRNN.forward = lambda *arguments: -forward(*arguments)")
    with pytest.raises(SystemExit, match=r"the worker for COMMIT \(numpy\) exited with status 1"):
        compare.main(ARGUMENTS)
    assert "AssertionError: y: " in capfd.readouterr().err
