"""Pretrained detectors."""
