"""Finds plugins, and loads components from them and from users' files."""
