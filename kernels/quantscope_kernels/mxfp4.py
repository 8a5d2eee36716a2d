"""The layout that the kernels read.

A weight [N, K] is two uint8 tensors: `codes` [N, K/2], two e2m1 elements a byte with the low nibble first, and
`scales` [N, K/32], one e8m0 byte for every 32 inputs.
"""

BLOCK = 32
BLOCK_BYTES = 16
MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)  # of codes 0 to 7; adding 8 negates
