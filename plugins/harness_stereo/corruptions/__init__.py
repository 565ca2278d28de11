"""Corruptions of stereo pairs: depth-dependent weather, and faults of the camera rig."""
