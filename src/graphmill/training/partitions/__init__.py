"""Rows in partitions, for models larger than memory or than one rank."""
