"""Runs the multi-process test cases of torch on our ranks."""
