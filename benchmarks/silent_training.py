"""Programs for silent_programs.py whose bug is in the training loop, each with a legal twin."""

import random

Template = tuple[str, str, dict[str, tuple[str, str]]]
"""A program, the finding that is due, and for each slot its buggy and its legal text."""


def _model(draw: random.Random) -> str:
    wrap = draw.choice(["DistributedDataParallel", "fully_shard"])
    return f"{wrap}(nn.Linear(4, {draw.randint(3, 9)}))"


def _rows(count: int) -> str:
    return f"torch.linspace(0, 1, {4 * count}).view(-1, 4)"


def skipped_step(draw: random.Random) -> Template:
    steps, rank = draw.randint(1, 6), draw.randrange(3)
    program = f"""
        model = DistributedDataParallel(nn.Linear(4, {draw.randint(1, 9)}))
        optimizer = torch.optim.{draw.choice(["SGD", "Adam"])}(model.parameters(), lr=0.1)
        for step in range(1, {steps + 1}):
            optimizer.zero_grad()
            model(torch.randn(5, 4)).square().mean().backward()
            if not (step == {(bad := draw.randint(1, steps))} and {{who}}):
                optimizer.step()
    """
    return program, f"since step {bad}: it skipped", {"who": (f"world.rank == {rank}", "True")}


def same_data(draw: random.Random) -> Template:
    program = f"""
        model, rows = {_model(draw)}, {_rows(3 * draw.randint(6, 12))}
        for batch in DataLoader(rows, {draw.randint(1, 3)}, sampler={{sampler}}):
            model(batch).sum().backward()
    """
    wrong = draw.choice(["None", "DistributedSampler(rows, rank=0)"])
    right = draw.choice(["DistributedSampler(rows)", "range(world.rank, len(rows), 3)"])
    return program, "SameData", {"sampler": (wrong, right)}


def same_shuffle(draw: random.Random) -> Template:
    program = f"""
        model, rows = {_model(draw)}, {_rows(draw.randint(18, 36))}
        loader = DataLoader(rows, {draw.randint(1, 3)}, sampler=DistributedSampler(rows))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        for epoch in range({draw.randint(2, 3)}):
            {{advance}}
            for batch in loader:
                model(batch).sum().backward()
                optimizer.step()
    """
    wrong = draw.choice(["pass", "loader.sampler.set_epoch(1)"])
    return program, "SameShuffle", {"advance": (wrong, "loader.sampler.set_epoch(epoch)")}


def sampler_mismatch(draw: random.Random) -> Template:
    program = f"""
        model, rows = {_model(draw)}, {_rows(draw.randint(18, 36))}
        sampler = DistributedSampler(rows, seed={{seed}})
        for epoch in range({draw.randint(1, 4)}):
            sampler.set_epoch(epoch)
            for batch in DataLoader(rows, {draw.randint(1, 3)}, sampler=sampler):
                model(batch).sum().backward()
    """
    wrong = draw.choice(["42 + world.rank", "torch.initial_seed()", "9 * (world.rank == 0)"])
    return program, "SamplerMismatch", {"seed": (wrong, str(draw.randrange(100)))}


def counted_padding(draw: random.Random) -> Template:
    program = f"""
        rows, total = {_rows(3 * draw.randint(1, 9) + draw.randint(1, 2))}, torch.zeros(1)
        for batch in DataLoader(rows, {draw.randint(1, 4)}, sampler={{sampler}}):
            total += batch.sum()
        dist.all_reduce(total)
    """
    right = draw.choice(
        ["range(world.rank, len(rows), 3)", "DistributedSampler(rows, drop_last=True)"]
    )
    return program, "the sampler's padding", {"sampler": ("DistributedSampler(rows)", right)}


def skipped_backward(draw: random.Random) -> Template:
    steps, rank = draw.randint(2, 6), draw.randrange(3)
    program = f"""
        model = {_model(draw)}
        for step in range({steps}):
            loss = model(torch.randn(5, 4)).sum()
            if not (step == {(bad := draw.randrange(steps))} and {{who}}):
                loss.backward()
    """
    return program, f"fell out of step after {bad} ", {"who": (f"world.rank == {rank}", "True")}


KINDS = (skipped_step, same_data, same_shuffle, sampler_mismatch, counted_padding, skipped_backward)
