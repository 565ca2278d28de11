"""Stereo datasets."""
