"""Triton kernels: written for ROCm, and the same source on CUDA."""
