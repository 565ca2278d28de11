"""Classifiers in ONNX files, run as differentiable torch modules."""
