"""Finds surrogate gradients (BPDA) for models that mask their own."""
