"""--join-job: one world on the hosts of a torchrun or Slurm job."""
