"""The contract of a model, and the wrappers and hooks around one."""
