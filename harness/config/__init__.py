"""Parses grid files, submissions and component options, without torch."""
