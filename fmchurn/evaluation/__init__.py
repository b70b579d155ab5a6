"""Metrics on labeled data, drift, model inspection and reports."""
