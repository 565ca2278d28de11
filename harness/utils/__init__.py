"""Utilities that are independent of grids and components."""
