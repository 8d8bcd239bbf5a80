"""Plays forward the calls of ranks that ran alone, and judges what comes of it."""
