"""The process that has imported torch, forks the ranks and outlives all their children."""
