"""The hooks on files and checkpoints. An error that passes them is not the backend's."""
