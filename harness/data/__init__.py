"""The contract of a dataset, and reading its samples in batches."""
