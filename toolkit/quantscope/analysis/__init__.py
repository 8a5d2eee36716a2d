"""Numbers about a checkpoint, as tidy tables. Nothing here draws."""
