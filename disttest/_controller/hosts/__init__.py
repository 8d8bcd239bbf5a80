"""One world on the hosts of a job: the first host's side, and each other host's agent."""
