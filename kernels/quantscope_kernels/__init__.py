"""Kernels for quantized weights, on plain tensors: see `layout` and `ops`. Only `use_backend` is public.

Importing this package does not import torch.
"""

from quantscope_kernels.backends import use_backend

__all__ = ["use_backend"]
