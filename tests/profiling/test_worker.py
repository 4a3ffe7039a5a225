import time
from contextlib import nullcontext, suppress
from types import SimpleNamespace

import psutil
import pytest

from fastrnn.profiling import worker
from fastrnn.profiling.timing import PHASES
from tests import processes


def test_one_stalled_pass_does_not_skew_the_phases(monkeypatch):
    typical = dict.fromkeys(PHASES, 1.0)
    passes = iter([typical | {"recurrence": 90.0}, typical, typical])
    monkeypatch.setattr(
        worker, "profile", lambda: nullcontext(SimpleNamespace(layers=[SimpleNamespace(phases=next(passes))]))
    )
    assert worker.measure_phase_seconds(lambda: None, 3) == typical


def test_memory_is_measured_without_heap_trim(monkeypatch):
    monkeypatch.delattr(psutil, "heap_trim", raising=False)
    result, _, peak_bytes = worker.measure_time_and_memory(lambda: b"x" * 100_000_000)
    assert peak_bytes > 0.9 * len(result)


def wait_until(condition, timeout=300):
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return result


def has_exited(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.parametrize("method", ["terminate", "kill"])
def test_the_worker_exits_when_the_command_is_killed(method):
    with processes.start("from fastrnn.cli import main; main('profile -T 10 --seconds 1e6'.split())") as command:

        def find_workers():
            with suppress(psutil.Error):  # a process that is still starting may deny access
                children = psutil.Process(command.pid).children()
                return [child for child in children if "fastrnn.profiling.worker" in child.cmdline()]

        try:
            (child,) = wait_until(find_workers)
        finally:
            getattr(command, method)()
    try:
        wait_until(lambda: has_exited(child))
    finally:
        with suppress(psutil.NoSuchProcess):
            child.kill()
