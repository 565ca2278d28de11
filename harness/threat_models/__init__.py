"""The geometry and validation of perturbations."""
