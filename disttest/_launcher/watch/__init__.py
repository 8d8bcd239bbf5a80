"""`--watch`: a supervisor that watches files, and a server that forks each run."""
