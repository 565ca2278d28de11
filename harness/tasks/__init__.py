"""The contracts of a task and a metric."""
