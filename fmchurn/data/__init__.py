"""In-memory data types: values, columns, labels and sparse batches."""
