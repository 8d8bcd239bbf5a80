"""The part of a dry run that runs in its ranks, and so may import torch."""
