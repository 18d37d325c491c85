"""The CPU runner: the decoder recorded as a program of numba kernels."""
