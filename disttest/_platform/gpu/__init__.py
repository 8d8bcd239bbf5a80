"""Finding GPUs and taking turns on them, without starting CUDA."""
