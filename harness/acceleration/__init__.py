"""Makes faster, verified copies of a model for attacks and training."""
