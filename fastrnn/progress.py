"""Progress on stderr: a bar on a terminal, and a few log lines elsewhere."""

import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from time import monotonic
from typing import Any, Self

REDRAW_SECONDS = 0.2
MAX_LOG_LINES = 5  # a job shorter than LOG_INTERVAL_SECONDS prints only the last
LOG_INTERVAL_SECONDS = 2.0


class Progress:
    """A context manager that counts to `total`. `status` is a format string for the values given to `advance`.

    >>> with Progress("training", 3, "loss {:.2f}", quiet=True) as progress:
    ...     for loss in 0.9, 0.5, 0.25:
    ...         progress.advance(loss)
    >>> progress.completed
    3
    """

    def __init__(self, title: str, total: int, status: str = "", quiet: bool = False) -> None:
        self.title, self.total, self.status = title, total, status
        self.completed = 0
        self._values: tuple[Any, ...] = ()
        self._quiet = quiet or sys.stderr is None
        self._bar: Any = None
        self._logged_count = 0
        self._next_output_time = float("inf")

    def __enter__(self) -> Self:
        if not self._quiet:
            self._next_output_time = monotonic() + (0 if sys.stderr.isatty() else LOG_INTERVAL_SECONDS)
        return self

    def advance(self, *values: Any, steps: int = 1) -> None:
        """Add `steps` to `completed`. The values are formatted only if they are shown."""
        self.completed += steps
        self._values = values
        if monotonic() >= self._next_output_time:
            self._report_progress()

    def __exit__(self, error: type[BaseException] | None, *_: object) -> None:
        if self._bar is not None:
            self._draw_bar()
            self._bar.stop()
        elif not self._quiet and error is None and self.completed > self._logged_count:
            self._print_log_line()

    def _format_status(self) -> str:
        return self.status.format(*self._values) if self._values else ""

    def _report_progress(self) -> None:
        if sys.stderr.isatty():
            self._draw_bar()
            self._next_output_time = monotonic() + REDRAW_SECONDS
        elif (self.completed - self._logged_count) * MAX_LOG_LINES >= self.total:
            self._print_log_line()
            self._next_output_time = monotonic() + LOG_INTERVAL_SECONDS

    def _print_log_line(self) -> None:
        print(
            f"{self.title}: {self.completed:,}/{self.total:,}  {self._format_status()}".rstrip(),
            file=sys.stderr,
            flush=True,
        )
        self._logged_count = self.completed

    def _draw_bar(self) -> None:
        if self._bar is None:
            from rich import console, progress

            self._bar = progress.Progress(
                progress.TextColumn("{task.description}", markup=False),
                progress.BarColumn(),
                progress.TaskProgressColumn(),
                progress.TimeRemainingColumn(elapsed_when_finished=True),
                progress.TextColumn("{task.fields[status]}", markup=False),
                console=console.Console(stderr=True),
                auto_refresh=False,  # a drawing thread would compete with the training loop for the GIL
                redirect_stdout=sys.stdout is not None and sys.stdout.isatty(),
            )
            self._task = self._bar.add_task(self.title, total=self.total, status="")
            self._bar.start()
        self._bar.update(self._task, completed=self.completed, status=self._format_status(), refresh=True)


class DelayedNotice:
    """Prints `message` once on a terminal, when the time spent in `measure` blocks reaches `delay_seconds`."""

    def __init__(self, message: str, delay_seconds: float) -> None:
        self._message: str | None = message
        self._remaining_seconds = delay_seconds

    @contextmanager
    def measure(self) -> Iterator[None]:
        """Count the block's duration. Blocks must not overlap."""
        timer = threading.Timer(self._remaining_seconds, self._print_message)
        # Without a thread, or with a stderr that is None, closed or not a file, there is no notice.
        with suppress(AttributeError, RuntimeError, ValueError):
            if self._message and sys.stderr.isatty():
                timer.start()
        start = monotonic()
        try:
            yield
        finally:
            timer.cancel()
            self._remaining_seconds -= monotonic() - start
            if timer.is_alive():
                timer.join()

    def _print_message(self) -> None:
        print(self._message, file=sys.stderr, flush=True)
        self._message = None
