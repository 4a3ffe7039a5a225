"""The engine under every front end. It checks arguments, plans the work, owns the buffers and calls the kernels."""

from fastrnn.engine.description import Cell, Options, Owner, Weights
from fastrnn.engine.execution_plan import ExecutionPlan
from fastrnn.engine.passes import Pass
from fastrnn.engine.stream import Stream

__all__ = ["Cell", "ExecutionPlan", "Options", "Owner", "Pass", "Stream", "Weights"]
