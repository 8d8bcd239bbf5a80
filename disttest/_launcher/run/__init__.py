"""`disttest run`: a script or a command as the one test of a run."""
