"""Staying whole when Lightning or Accelerate handles the loader."""
