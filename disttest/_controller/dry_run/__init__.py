"""Runs the ranks of a test one after another, each alone."""
