"""Random access to the lines of text files.

paths -> decoding -> scanning -> index (in the cache) -> reader -> parsing -> dataset
"""
