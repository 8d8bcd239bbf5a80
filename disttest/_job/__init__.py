"""Taking part in a torchrun or Slurm job. Nothing here imports torch or pytest."""
