"""Validates a grid, and expands it into model variants and cells."""
