"""The parts of a rank that watch its calls of torch.distributed."""
