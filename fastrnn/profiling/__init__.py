"""Profiling of time and memory, and measurement of gradient decay over time steps."""

from fastrnn.profiling.layer_reach import LayerReach, Saturation
from fastrnn.profiling.reach import Reach, gradient_reach
from fastrnn.profiling.timing import LayerProfile, Profile, profile

__all__ = ["LayerProfile", "LayerReach", "Profile", "Reach", "Saturation", "gradient_reach", "profile"]
