"""A checkpoint as a transformers model. transformers is imported only when one is built."""
