"""The record of a training run: how a rank takes it, and how the controller reads it."""
