"""Pure functions from what the ranks did to a verdict and its explanation."""
