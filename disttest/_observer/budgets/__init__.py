"""All of `disttest.measure`."""
