"""Quantized torch modules. They take a `QuantizedWeight`, and know nothing of files."""
