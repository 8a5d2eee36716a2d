"""C++ kernels with vector intrinsics, chosen at run time, and a torch fallback."""
