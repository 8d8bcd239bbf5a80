"""Each rank saves the state of its own random generator, all under one key."""

import torch
import torch.distributed.checkpoint as dcp

REPORT = "ranks 0-1: CheckpointConflict: they save different values under 'rng'"


def test_bug(world):
    dcp.save({"rng": torch.get_rng_state()}, checkpoint_id=world.tmp_path)  # BUG


def test_fixed(world):
    dcp.save({f"rng_{world.rank}": torch.get_rng_state()}, checkpoint_id=world.tmp_path)
