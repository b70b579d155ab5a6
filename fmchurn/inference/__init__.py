"""Batch prediction and recommendation for files."""
