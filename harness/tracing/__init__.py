"""Records the files and environment variables that components use."""
