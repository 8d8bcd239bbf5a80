"""The checks in a rank for bugs that neither hang nor raise."""
