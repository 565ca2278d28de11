"""Rank entries, and render the leaderboards' tables, plots and HTML page."""
