"""Helpers that tests share. Only `graphs` imports TensorFlow."""
