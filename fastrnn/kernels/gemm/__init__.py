"""The matrix product: packing, register tiles, cache blocking, and copies between layouts."""
