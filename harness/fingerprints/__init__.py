"""Decides whether a stored result is still valid, beyond its cache key."""
