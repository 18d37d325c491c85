"""Triton kernels.

Whatever varies with the batch is a run-time value that is never specialised on, so that one row
meets the same machine code, or the same chain of sums, in every step.
"""
