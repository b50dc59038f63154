"""Watch an unchanged script and report its silent faults and its bottleneck."""
