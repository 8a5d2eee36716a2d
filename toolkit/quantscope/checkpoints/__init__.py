"""Reading and writing checkpoints. Everything in one is untrusted."""
