"""Stereo networks. Attribute names follow the published checkpoints."""
