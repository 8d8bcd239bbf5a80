"""`--same-as-one-rank`: compares the training on N ranks with that on one."""
