"""The reference implementation: recurrent networks in plain NumPy, one step at a time.

N is the batch, T the steps, D the inputs, H the hidden units and P the width of h (H, unless an LSTM projects it).
Nothing here imports fastrnn or checks its arguments, and everything computes in the dtype it is given.
"""
