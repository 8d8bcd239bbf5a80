"""What disttest stands on: Linux processes, GPUs, and private parts of torch and pytest."""
