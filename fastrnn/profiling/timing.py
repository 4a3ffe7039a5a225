"""`fastrnn.profile`: time, speed and memory by layer and phase, around the caller's own code."""

import functools
import json
import os
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import numpy as np

from fastrnn.codegen.jit import build_listeners
from fastrnn.engine.observers import Call, observers
from fastrnn.engine.peak import measure_peak
from fastrnn.engine.threads import get_num_threads
from fastrnn.files import replace_file
from fastrnn.profiling import methods
from fastrnn.profiling.text import format_duration, format_layer_name, format_size, format_table

PHASES = ("packing", "input product", "recurrence", "recomputation", "backward", "weight gradients")
MAX_EVENTS = 200_000  # about 60 MB; later events still count in the totals

get_peak_gflops = functools.cache(measure_peak)


@dataclass
class LayerProfile:
    """The kernel calls of one direction of one recurrent layer."""

    name: str
    dtype: np.dtype
    threads: int  # the thread limit
    steps: int = 0  # forward time steps of the whole batch
    flops: int = 0  # in matrix products; those that recomputation repeats are not counted
    peak_bytes: int = 0  # the most that one pass held in tape, checkpoints and workspace
    phases: dict[str, float] = field(default_factory=lambda: dict.fromkeys(PHASES, 0.0))  # seconds

    @property
    def seconds(self) -> float:
        return sum(self.phases.values())

    @property
    def seconds_per_step(self) -> float | None:
        """None if the profile recorded only the backward pass."""
        return self.seconds / self.steps if self.steps else None

    @property
    def gflops(self) -> float:
        return self.flops / self.seconds / 1e9 if self.seconds else 0.0

    @property
    def share_of_peak(self) -> float:
        """The machine's peak is measured on first use, which takes 0.2 s."""
        return self.gflops / get_peak_gflops(self.dtype, self.threads)


class Event(NamedTuple):
    category: str
    name: str
    thread: int
    start: float
    end: float
    details: dict[str, Any] | None


class Profile:
    """The measurements of a `with` block. `print` it for the tables. Times are in seconds.

    `layers` holds the recurrent layers' kernels, and `other` the rest of fastrnn: other layers and optimisers by
    class, and the checks and allocation around the kernels. With `compile_seconds` and `outside_seconds` they add up
    to `wall_seconds`, or to more if several Python threads were in fastrnn at once.
    """

    def __init__(self) -> None:
        self.layers: list[LayerProfile] = []
        self.other: dict[str, float] = defaultdict(float)
        self.compile_seconds = 0.0
        self._layers_by_key: dict[Hashable, LayerProfile] = {}
        self._owners: dict[Hashable, str] = {}
        self._names: Counter[str] = Counter()
        self._events: list[Event] = []
        self._dropped_event_count = 0
        self._seconds_by_thread: dict[int, float] = defaultdict(float)  # seconds in fastrnn, by thread
        self._lock = threading.Lock()
        self._start: float | None = None
        self._end: float | None = None

    def __enter__(self) -> Self:
        if self._start is not None:
            raise RuntimeError("this profile has been entered before; expected a new one from fastrnn.profile()")
        methods.add_listener(self)
        self._start = time.perf_counter()
        observers.append(self)
        build_listeners.append(self._on_build)
        return self

    def __exit__(self, *error: object) -> None:
        build_listeners.remove(self._on_build)
        observers.remove(self)
        self._end = time.perf_counter()
        methods.remove_listener(self)

    def _record(
        self, category: str, name: str, start: float, end: float, self_seconds: float, details: Any = None
    ) -> None:
        """Record an interval. `self_seconds` excludes the intervals nested in it."""
        self._seconds_by_thread[threading.get_ident()] += self_seconds
        if len(self._events) < MAX_EVENTS:
            self._events.append(Event(category, name, threading.get_native_id(), start, end, details))
        else:
            self._dropped_event_count += 1

    def _on_build(self, kernel: str, start: float, end: float) -> None:
        with self._lock:
            self.compile_seconds += end - start
            self._record("compile", kernel, start, end, end - start)

    def get_recorded_seconds(self) -> float:
        """How long this thread has been in fastrnn, not counting methods that are still running."""
        return self._seconds_by_thread.get(threading.get_ident(), 0.0)

    def on_method(self, category: str, name: str, start: float, end: float, recorded_at_start: float) -> None:
        self_seconds = end - start - (self.get_recorded_seconds() - recorded_at_start)
        with self._lock:
            self.other[category] += self_seconds
            self._record("method", name, start, end, self_seconds)

    def _get_layer_profile(self, call: Call) -> LayerProfile:
        owner = call.owner or call.step
        key = owner, call.slot, call.step, call.dtype
        if key not in self._layers_by_key:
            if owner not in self._owners:
                name = call.owner.name if call.owner else "layer"
                self._names[name] += 1
                self._owners[owner] = name if self._names[name] == 1 else f"{name} #{self._names[name]}"
            name = format_layer_name(self._owners[owner], call.slot, call.reverse)
            self._layers_by_key[key] = LayerProfile(name, call.dtype, max(call.threads, get_num_threads()))
            self.layers.append(self._layers_by_key[key])
        return self._layers_by_key[key]

    def __call__(self, call: Call) -> None:
        with self._lock:
            layer, is_recomputation = self._get_layer_profile(call), call.kind == "recomputation"
            seconds = call.end - call.start
            phases = {"recomputation": seconds} if is_recomputation else call.phases
            for phase, part in phases.items():
                layer.phases[phase] += part
            layer.steps += len(call.steps) if call.kind == "forward" else 0
            layer.flops += 0 if is_recomputation else call.flops
            layer.peak_bytes = max(layer.peak_bytes, call.held_bytes)
            details = {"N": call.N, "first step": call.steps.start, "steps": len(call.steps)}
            timings = {f"{phase} (us)": 1e6 * part for phase, part in phases.items() if part}
            self._record(call.kind, f"{layer.name} {call.kind}", call.start, call.end, seconds, details | timings)

    @property
    def wall_seconds(self) -> float:
        return 0.0 if self._start is None else (self._end or time.perf_counter()) - self._start

    @property
    def outside_seconds(self) -> float:
        """The wall time minus the longest time that any thread spent in fastrnn."""
        return max(0.0, self.wall_seconds - max(self._seconds_by_thread.values(), default=0))

    @property
    def parts(self) -> dict[str, float]:
        """The wall time by category."""
        return {
            "recurrent kernels": sum(layer.seconds for layer in self.layers),
            **self.other,
            "compiling and loading": self.compile_seconds,
            "outside fastrnn": self.outside_seconds,
        }

    def __str__(self) -> str:
        wall = self.wall_seconds
        parts = self.parts | {"wall time": wall}
        rows = [[name, format_duration(seconds), f"{seconds / (wall or 1):.0%}"] for name, seconds in parts.items()]
        tables = [format_table(["", "time", "share"], rows)]
        if self.layers:
            speeds = [
                [
                    layer.name,
                    format_duration(layer.seconds),
                    format_duration(layer.seconds_per_step),
                    f"{layer.gflops:.1f}",
                    f"{layer.share_of_peak:.0%}",
                    format_size(layer.peak_bytes),
                ]
                for layer in self.layers
            ]
            tables.append(format_table(["layer", "time", "per step", "GFLOP/s", "of peak", "memory"], speeds))
            tables.append(format_phase_table("layer", [(layer.name, layer.phases) for layer in self.layers]))
        return "\n\n".join(tables)

    def export_chrome_trace(self, path: str | os.PathLike[str]) -> None:
        """Write the first `MAX_EVENTS` events as JSON for Perfetto or chrome://tracing."""
        origin = self._start or 0.0
        events = [
            {"ph": "X", "cat": category, "name": name, "pid": os.getpid(), "tid": thread, "args": details or {}}
            | {"ts": 1e6 * (start - origin), "dur": 1e6 * (end - start)}
            for category, name, thread, start, end, details in self._events
        ]
        trace = {"traceEvents": events, "otherData": {"events left out": self._dropped_event_count}}
        with replace_file(path) as file:
            file.write(json.dumps(trace).encode())


def format_phase_table(heading: str, rows: list[tuple[str, dict[str, float]]]) -> str:
    """Each row's seconds by phase, as shares."""
    shares = [
        [name, *(f"{phases[phase] / (sum(phases.values()) or 1):.0%}" for phase in PHASES)] for name, phases in rows
    ]
    return format_table([heading, *PHASES], shares)


def profile() -> Profile:
    """Time everything that fastrnn does inside a `with` block, from NumPy or PyTorch and on any thread.

    >>> from fastrnn.layers import TimeRNN
    >>> layer = TimeRNN(np.ones((2, 3)), np.eye(3), np.zeros(3))
    >>> with profile() as p:
    ...     dxs = layer.backward(layer.forward(np.ones((4, 50, 2))))
    >>> [(layer.name, layer.steps) for layer in p.layers]
    [('TimeRNN', 50)]
    """
    return Profile()
