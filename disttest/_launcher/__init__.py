"""The disttest command."""
