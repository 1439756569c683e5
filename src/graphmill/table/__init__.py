"""A sharded table of sparse parameters that trains itself."""
