"""The `harness` command and the modules that only it uses."""
