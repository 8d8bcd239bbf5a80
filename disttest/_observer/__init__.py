"""The part of a rank that intercepts torch, and turns what it sees into events."""
