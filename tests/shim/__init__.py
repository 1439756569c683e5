"""Runs the real .cu files on the host, behind the real launcher. For tests only."""
