"""The ranks as the controller holds them: their start, each step, and their end."""
