"""Operating system and TensorFlow runtime utilities."""
