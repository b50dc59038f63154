"""Batches: their order, the workers that make them and their way back."""
