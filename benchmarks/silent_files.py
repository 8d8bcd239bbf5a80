"""The silent bugs in the use of files and checkpoints, and those that a budget shows."""

import random

Program = tuple[str, str, dict[str, tuple[str, str]]]
"""A template, the finding that is due, and each slot's text with the bug and without it."""

_ORDERS = (
    "dist.barrier()",
    "dist.all_reduce(torch.ones(1), async_op=True).wait()",
    "dist.broadcast_object_list([0], src=0)",
)
_SAVES = ("torch.save({}, path)", "path.write_text(str({}))")


def folder_not_made(draw: random.Random) -> Program:
    template = f"""
        path = world.tmp_path / "step" / str(world.rank)
        if world.rank == 0:
            path.parent.mkdir()
        else:
            time.sleep({draw.uniform(0, 0.03):.3f})
        {{order}}
        {draw.choice(_SAVES).format(1)}
    """
    return template, "FileRace", {"order": ("", draw.choice(_ORDERS))}


def one_path(draw: random.Random) -> Program:
    template = f"""
        path = world.tmp_path / {{name}}
        {draw.choice(_SAVES).format("world.rank")}
    """
    return template, "FileRace", {"name": ("'state'", "str(world.rank)")}


def removed_too_soon(draw: random.Random) -> Program:
    template = f"""
        path = world.tmp_path / "old"
        if world.rank == 0:
            {draw.choice(_SAVES).format(1)}
        {draw.choice(_ORDERS)}
        path.read_bytes()
        {{order}}
        if world.rank == 0:
            time.sleep({draw.uniform(0, 0.03):.3f})
            path.unlink()
    """
    return template, "FileRace", {"order": ("", "dist.barrier()")}


def one_key(draw: random.Random) -> Program:
    value = draw.choice(["torch.get_rng_state()", "world.rank", "[torch.rand(3)]"])
    template = f"""
        import torch.distributed.checkpoint as dcp

        state = dict([({{key}}, {value})], weight=torch.ones({draw.randint(1, 9)}))
        dcp.{draw.choice(["save({})", "async_save({}).result()"]).format("state, **where")}
    """.replace("**where", "checkpoint_id=world.tmp_path")
    return template, "CheckpointConflict", {"key": ("'own'", "str(world.rank)")}


def lost_no_sync(draw: random.Random) -> Program:
    template = f"""
        import disttest

        model = DistributedDataParallel(nn.Linear({(n := draw.randint(2, 9))}, 1))
        with disttest.measure() as used:
            for _ in range({draw.randint(1, 3)}):
                with {{context}}:
                    model(torch.rand({n})).backward()
            model(torch.rand({n})).backward()
        assert used.count("all_reduce") == 1
    """
    return template, "AssertionError", {"context": ("torch.enable_grad()", "model.no_sync()")}


KINDS = (folder_not_made, one_path, removed_too_soon, one_key, lost_no_sync)
