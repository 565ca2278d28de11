"""Builds defended models, attacks them, and scores and aggregates the outcomes."""
