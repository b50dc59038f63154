"""Datasets that cost one copy of memory."""
