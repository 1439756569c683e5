"""A sharded table of sparse parameters that trains itself, and click models on it."""
