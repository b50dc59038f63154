"""One reader: fetching, streams, `shard` and generators."""
