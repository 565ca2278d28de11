"""Reads weights files without executing anything from them."""
