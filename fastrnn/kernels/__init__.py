"""Compiled code: packing, the matrix product, cell equations and the time loops. Kernels trust their arguments."""
