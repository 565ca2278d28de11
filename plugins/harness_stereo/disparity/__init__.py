"""The disparity task, its metrics and its models."""
