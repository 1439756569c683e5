"""Implicit alternating least squares, for counts and clicks."""
