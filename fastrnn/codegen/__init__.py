"""Explicit vectors for Numba, and the compiler driver. The only package that imports llvmlite."""
