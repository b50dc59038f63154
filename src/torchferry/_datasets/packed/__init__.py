"""Samples stored by column in one mapping. docs/packed-format.md describes the bytes.

    samples -> writers -> spool -> image (container + buffers) -> columns -> a sample
                                                                     `-> gather, graph_gather -> a batch

A dataset in memory and a saved one have the same bytes. Nothing writes to them once they are mapped.
"""
