"""The result store, and the files of an output directory."""
