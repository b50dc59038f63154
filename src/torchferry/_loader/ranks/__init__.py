"""`distributed=True`."""
