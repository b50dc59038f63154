"""From the records of a run to findings and a profile. Nothing here imports torch."""
