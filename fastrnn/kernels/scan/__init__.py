"""The time loop, forward and backward, for any compiled step. `layout.py` draws its buffers."""
