"""The backend nccl_sim: CPU tensors over gloo, under NCCL's rules."""
