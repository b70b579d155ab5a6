"""The subclasses of `FM` that train.py's `architecture` selects. Each is also an example."""
