"""The decoder on an NVIDIA GPU, in Triton kernels."""
