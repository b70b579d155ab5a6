"""Readers of CSV, Parquet, workbook, DataFrame and libsvm input."""
