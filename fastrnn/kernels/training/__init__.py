"""The non-recurrent kernels of a training step: affine, embedding, losses and optimiser updates."""
