"""Start, watch and end children."""
