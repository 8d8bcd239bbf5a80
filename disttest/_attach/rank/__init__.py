"""What runs in a process that disttest has not started."""
