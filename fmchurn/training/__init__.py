"""The compiled training loop, its input pipeline and its callbacks."""
