"""`fastrnn profile`."""

import json
from dataclasses import replace

import numpy as np
import pytest

from fastrnn import get_num_threads
from fastrnn.cli import main
from fastrnn.cli.profile import expand_lengths
from fastrnn.profiling import worker
from fastrnn.profiling.sweep import Case
from fastrnn.profiling.text import format_duration, format_size
from fastrnn.profiling.timing import PHASES
from tests.compare import assert_close


def test_tables_json_and_plot_are_written_when_a_length_exceeds_memory(tmp_path, capsys):
    files = "--json", str(tmp_path / "run.json"), "--plot", str(tmp_path / "run.svg")
    assert main(["profile", "-T", "10", "2e4", "1e13", "--budget", "0", "--seconds", "0", *files]) == 0
    printed = capsys.readouterr()
    assert all(word in printed.out for word in ("per step", "GFLOP/s", "of peak", "peak memory", "20,000", *PHASES))
    assert "left out fastrnn from T = 10,000,000,000,000: this pass needs" in printed.err

    short, long = json.loads((tmp_path / "run.json").read_text())
    assert long["case"]["T"] == 20_000 and long["flops"] == 6 * 4 * 20_000 * 72 * 256
    assert long["phases"]["recomputation"] > short["phases"]["recomputation"] == 0
    results_bytes = 4 * 20_000 * 72 * 4
    assert short["peak_bytes"] < results_bytes < long["peak_bytes"] < 2 * results_bytes
    assert "Peak extra memory" in (tmp_path / "run.svg").read_text()


def test_peak_memory_includes_reused_heap_blocks():
    def allocate():
        return [np.ones(50_000, np.uint8) for _ in range(1000)]

    kept = allocate()[::100]  # These keep the freed blocks between them in the heap.
    blocks, _, peak_bytes = worker.measure_time_and_memory(allocate)
    assert peak_bytes > 0.8 * len(blocks) * kept[0].nbytes


@pytest.mark.parametrize("last_only", [False, True])
@pytest.mark.parametrize("cell", ["lstm", "gru", "rnn"])
def test_pytorch_computes_the_same_gradient(cell, last_only):
    torch = pytest.importorskip("torch")
    # The worker sets the thread count, and this process should keep its own.
    case = Case(cell, 3, 6, 2, 5, layers=2, last_only=last_only, dtype="float64", threads=get_num_threads())
    actual = worker.measure(case, 0)
    expected = worker.measure(replace(case, library="PyTorch", threads=torch.get_num_threads()), 0)
    assert any(expected["first_dx"])
    # The GRU's 1 - z is 6e-6 here, which magnifies one rounding of z to 2e-11.
    assert_close(actual["first_dx"], expected["first_dx"], tolerance=1e-10)


def test_a_range_of_lengths_expands_geometrically():
    assert expand_lengths([10**4, 100], None) == [100, 1000, 10_000]
    assert expand_lengths([10, 160], 5) == [10, 20, 40, 80, 160]
    assert expand_lengths([1, 3], 10**12) == [1, 2, 3]
    assert expand_lengths([7, 7], None) == expand_lengths([7], None) == [7]
    assert expand_lengths([9, 2, 500], None) == [2, 9, 500]


@pytest.mark.parametrize("arguments", ["-T 0", "-T 1.5", "-T nan", "-H -3", "-N many", "--budget inf", "--cell x"])
def test_invalid_numbers_are_usage_errors(arguments, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["profile", *arguments.split()])
    assert f"argument {arguments.split()[0]}" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--plot run.txt", "expected a suffix such as .png"),
        ("--json missing/run.json", "a directory that exists"),
        ("--json run.png --plot run.png", "expected two files"),
        ("-T 5 --points 3", "expected a range"),
        ("-H 1e7", "use fewer rows, steps or units"),
    ],
)
def test_invalid_options_print_a_one_line_error(arguments, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert main(["profile", *arguments.split()]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line and not list(tmp_path.iterdir())


def test_durations_and_sizes_have_three_digits_and_a_unit():
    assert list(map(format_duration, (0, 5.114e-6, 0.99999e-3, 1234))) == ["0 ns", "5.11 us", "1.00 ms", "1,234 s"]
    assert list(map(format_size, (0, 66.14e6, 15e9))) == ["0 kB", "66.1 MB", "15.0 GB"]
