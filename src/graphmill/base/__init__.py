"""Errors, settings, checked arrays and the thread pool."""
