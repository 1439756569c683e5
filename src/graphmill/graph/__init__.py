"""Graphs: building, reading, walking and generating them."""
