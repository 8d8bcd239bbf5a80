"""Timing imports, and making them in one process on behalf of its forks."""
