"""Scores vectors on labels, held-out edges and word pairs, and splits edges for that."""
