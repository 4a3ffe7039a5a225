"""`fastrnn.explain`: what became of each loop that a function ran."""

from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any, NamedTuple

from fastrnn.codegen.regions import get_region_kernel
from fastrnn.engine.layer import Layer
from fastrnn.graph import ir
from fastrnn.graph.program import Command, Product, Program, Region, Space


class FusedLoop(NamedTuple):
    layer: Layer
    kept_bytes: int
    recomputes: bool


class LoopReport(NamedTuple):
    """A loop is either `fused`, or has the `reason` why not."""

    name: str
    fused: FusedLoop | None
    reason: str | None

    def list_programs(self) -> dict[str, Program]:
        if self.fused is None:
            return {}
        layer = self.fused.layer
        step, tape_format, keeps_tape = layer.step, layer.plan.tape.format, layer.options.keep_tape
        programs = {"forward": step.make_forward(tape_format, keeps_tape)}
        if keeps_tape:
            needs_dx = (True,) * (len(step.loop.inputs) - (layer.batch.mask is not None))
            programs["backward"] = step.make_backward(tape_format, (True,) * len(step.loop.outputs), needs_dx, False)
        return programs

    def _list_lines(self, layer: Layer, kept_bytes: int, recomputes: bool) -> Iterator[str]:
        step, batch, thread_count = layer.step, layer.batch, layer.plan.schedule.thread_count
        yield f"{self.name}: fused, N = {batch.N}, T = {batch.T}, {layer.dtype}, threads = {thread_count}"
        operations = (node.op for node in step.weights.nodes if node.args and node.op not in ("reshape", "broadcast"))
        yield f"  once per call: {', '.join(dict.fromkeys(operations)) or 'nothing'}"
        for direction, program in self.list_programs().items():
            phases = {"before the steps": program.before, "each step": program.step, "after the steps": program.after}
            for phase, commands in phases.items():
                yield from [f"  {direction}, {phase}:"] * bool(commands)
                yield from (f"    {_describe_command(command)}" for command in commands)
        if layer.options.keep_tape:
            tape = step.lay_out_tape(layer.plan.tape.format)
            nodes = [node for node, location in tape.locations.items() if location.space == Space.TAPE] + tape.inputs
            saved = [f"{node.op} ({node.width})" for node in nodes]
            yield f"  saved for each step: {', '.join(saved) or 'nothing'}"
            yield f"  kept: {kept_bytes:,} bytes{', with recomputation' * recomputes}"

    def __str__(self) -> str:
        return "\n".join(self._list_lines(*self.fused)) if self.fused else f"{self.name}: not fused: {self.reason}"

    def format_graph(self) -> str:
        """The simplified forward graph, with one line for each node."""
        if self.fused is None:
            return ""
        loop = self.fused.layer.step.loop
        names = {node: f"v{index}" for index, node in enumerate(ir.sort_topologically(loop.next_carry + loop.outputs))}
        lines = []
        for node, name in names.items():
            operands = [names[arg] for arg in node.args] + ([] if node.attribute is None else [str(node.attribute)])
            lines.append(f"{name} = {node.op}({', '.join(operands)})  # width {node.width}")
        carry, outputs = (", ".join(names[node] for node in nodes) for nodes in (loop.next_carry, loop.outputs))
        return "\n".join([*lines, f"return ({carry}), ({outputs})"])

    def format_assembly(self) -> str:
        """The machine code of each elementwise region."""
        if self.fused is None:
            return ""
        dtype, programs = self.fused.layer.dtype, self.list_programs().values()
        regions = [c for p in programs for c in p.commands if isinstance(c, Region)]
        return "\n".join(
            f"# {_describe_command(r)}\n{get_region_kernel(r, dtype).emit_assembly(dtype)}" for r in regions
        )


def _describe_command(command: Command) -> str:
    if isinstance(command, Product):
        return f"product, {command.operand.width} by {command.result.width}"
    operations = (instruction.op for instruction in command.code if instruction.op not in ("load", "store", "constant"))
    return f"loop, width {command.width}: {', '.join(dict.fromkeys(operations)) or 'copy'}"


class Explanation(NamedTuple):
    """The function's `result`, and a report for each distinct loop. Print it."""

    result: Any
    loops: list[LoopReport]

    def __str__(self) -> str:
        return "\n".join(map(str, self.loops)) or "no scan ran"


_reports: ContextVar[list[LoopReport] | None] = ContextVar("reports", default=None)


def get_step_name(step: Callable[..., Any]) -> str:
    return getattr(step, "__name__", type(step).__name__)


def report_loop(step: Callable[..., Any], outcome: FusedLoop | str) -> None:
    """A front end calls this with a fused loop, or the reason why it is not fused."""
    if (reports := _reports.get()) is not None:
        name = get_step_name(step)
        reports.append(LoopReport(name, None, outcome) if isinstance(outcome, str) else LoopReport(name, outcome, None))


def explain(function: Callable[..., Any], *arguments: Any, **keywords: Any) -> Explanation:
    """Call the function, and report each scan that it runs on this thread: what was fused and saved, or why not.

    Each item of the result's `loops` also has `format_graph()` and `format_assembly()`.

    >>> import fastrnn, numpy as np
    >>> print(explain(fastrnn.scan, lambda _, h, x: (np.tanh(h + x), None), None, np.zeros(8), np.ones((5, 8))))
    <lambda>: fused, N = 1, T = 5, float64, threads = 1
      once per call: nothing
      forward, each step:
        loop, width 8: add, tanh
    """
    reports: list[LoopReport] = []
    token = _reports.set(reports)
    try:
        return Explanation(function(*arguments, **keywords), [*{str(report): report for report in reports}.values()])
    finally:
        _reports.reset(token)
