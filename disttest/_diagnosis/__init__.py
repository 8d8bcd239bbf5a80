"""Pure functions from the evidence of a step to its verdict."""
