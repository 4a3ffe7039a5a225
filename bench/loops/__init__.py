"""Users' time loops: each step function is written once, and runs under fastrnn, JAX and PyTorch."""
