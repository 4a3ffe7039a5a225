import re
from importlib import metadata

import pytest

from fastrnn.cli import main


def parse_errors(output):
    """Each model's held-out and fed-back errors."""
    rows = [line.split() for line in output.splitlines() if line.startswith(("RNN", "LSTM", "custom"))]
    return {name: (float(held_out_error), float(feedback_error)) for name, held_out_error, feedback_error, _ in rows}


def test_all_models_continue_the_sine(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert main(["demo"]) == 0
    errors = parse_errors(capsys.readouterr().out)
    assert list(errors) == ["RNN", "LSTM", "custom"]
    for held_out_error, feedback_error in errors.values():  # the noise alone scores 0.029, and a flat line 0.71
        assert held_out_error < 0.04 and feedback_error < 0.25
    assert (tmp_path / "fastrnn-demo.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("options", [["sine-post"], ["temperature-post", "--epochs", "100"]])
def test_blog_post_experiments_converge(options, tmp_path, capsys):
    assert main(["demo", "--out", str(tmp_path / "plot.svg"), "--experiment", *options]) == 0
    assert max(held_out_error for held_out_error, _ in parse_errors(capsys.readouterr().out).values()) < 0.3


@pytest.mark.parametrize("options", [["--epochs", "0"], ["--out", "plot.txt"], ["--out", "absent/plot.png"]])
def test_bad_options_are_reported_before_training(options, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert main(["demo", *options]) == 1
    (message,) = capsys.readouterr().err.splitlines()
    assert options[1] in message and not list(tmp_path.iterdir())


def test_version_flag_prints_the_package_version(capsys):
    with pytest.raises(SystemExit):
        main(["--version"])
    assert capsys.readouterr().out == f"fastrnn {metadata.version('fastrnn')}\n"


def test_commands_run_from_a_checkout_that_is_not_installed(monkeypatch, capsys):
    def raise_not_found(package):
        raise metadata.PackageNotFoundError(package)

    monkeypatch.setattr(metadata, "version", raise_not_found)
    assert main(["info"]) == 0
    assert re.search(r"^fastrnn +not installed$", capsys.readouterr().out, re.MULTILINE)
