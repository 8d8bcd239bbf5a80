"""The backend dry_run: each rank runs alone, and the calls of all are replayed afterwards."""
