"""Test infrastructure for torch.distributed."""
