"""Runs a plan: schedules jobs on workers, and stores their results."""
