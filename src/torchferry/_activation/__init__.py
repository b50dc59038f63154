"""The patches of `run` and `install()`, and their way into other interpreters."""
