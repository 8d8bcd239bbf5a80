"""The correct jobs and the planted bugs of one_rank.py. It does not import torch."""

import itertools
import random

# The split of the data, that of the model, and the world sizes.
LAYOUTS = [
    ("ddp", "", (2, 4)),
    ("fsdp", "", (2, 4)),
    ("hsdp", "", (4,)),
    ("zero", "", (2,)),
    ("", "tensor", (2,)),
    ("", "sequence", (2,)),
    ("", "megatron", (2, 4)),
    ("", "pipeline", (2,)),
    ("", "expert", (2, 4)),
    ("fsdp", "tensor", (4,)),
    ("fsdp", "sequence", (4,)),
    ("ddp", "megatron", (4,)),
    ("by_hand", "pipeline", (4,)),
    ("by_hand", "expert", (4,)),
]
_LOSS = "from the loss onward"
# For each bug its layout, what else it needs, and what the first line of its report must say.
BUGS = {
    "loss_averaged_per_rank": ("ddp", "", {}, _LOSS),
    "gradients_summed_not_averaged": ("by_hand", "", {}, f"{_LOSS}.* 2.0, the world size"),
    "last_pass_under_no_sync": ("ddp", "", {"accumulation": 2}, _LOSS),
    "a_gradient_not_averaged": ("by_hand", "", {}, "gradient of blocks.0.mlp.up.weight"),
    "shares_overlap": ("ddp", "", {}, "the data differ"),
    "a_seed_for_each_rank": ("fsdp", "", {}, "initial weights"),
    "rate_times_world_size": ("ddp", "", {}, "step 1: the learning rate.* the world size"),
    "scheduler_steps_for_each_rank": ("ddp", "", {}, "step 2: the learning rate"),
    "a_rank_skips_a_step": ("by_hand", "", {}, "rank 1: .* took 2 steps"),
    "metric_of_one_rank": ("ddp", "", {}, "tracked value loss"),
    "last_update_not_broadcast": ("zero", "", {}, "step 2: the change of head.weight"),
    "optimizer_takes_local_norms": ("fsdp", "", {"optimizer": "Lamb"}, "step 1: the update of"),
    "clipping_by_local_norm": ("fsdp", "", {"clips": True}, "the clipping"),
    "clipping_before_the_sum": ("by_hand", "", {"clips": True}, "the clipping"),
    "norm_counts_copies_twice": ("", "megatron", {"clips": True}, "the clipping"),
    "clipping_of_each_stage": ("", "pipeline", {"clips": True}, "the clipping"),
    "no_sum_in_forward": ("", "megatron", {}, "output of the module blocks.1.mlp.down"),
    "no_sum_in_backward": ("", "megatron", {}, "gradient of blocks.1.norm2"),
    "sum_in_both_passes": ("", "megatron", {}, "gradient of blocks.1.mlp.down.weight"),
    "bias_added_on_each_rank": ("", "megatron", {}, "output of the module blocks.1.mlp.down"),
    "qkv_split_in_one_piece": ("", "megatron", {}, "output of the module blocks.1.attention"),
    "embedding_mask_off_by_one": ("", "megatron", {}, "output of the module embed"),
    "optimizer_made_before_the_split": ("", "megatron", {}, "gets a gradient of embed.weight"),
    "sum_over_the_wrong_group": ("ddp", "megatron", {}, "output of the module blocks.1.mlp.down"),
    "norm_gradient_not_summed": ("", "sequence", {}, "gradient of blocks.0.norm2.weight"),
    "tied_gradient_not_summed": ("", "pipeline", {}, "gradient of embed.weight"),
    "loss_divided_by_microbatches": ("", "pipeline", {}, f"{_LOSS}.* 0.5"),
    "tokens_return_unsorted": ("", "expert", {}, "output of the module blocks.1.mlp"),
    "router_gradient_not_averaged": ("", "expert", {}, "gradient of blocks.1.mlp.router"),
    "expert_gradient_divided_by_copies": ("", "expert", {}, "gradient of blocks.1.mlp.experts"),
}


def correct(count: int, seed: int) -> list[tuple[int, dict]]:
    """World sizes and jobs, which go through every mix of layout, dtype and optimizer."""
    draw, jobs = random.Random(seed), []
    mixes = itertools.product(("float32", "bfloat16", "mixed"), ("SGD", "AdamW"), LAYOUTS)
    mixes = draw.sample(mixes := list(mixes), len(mixes))
    for precision, optimizer, (data, inner, sizes) in itertools.islice(
        itertools.cycle(mixes), count
    ):
        job = {"data": data, "inner": inner, "precision": precision, "optimizer": optimizer}
        job |= {"steps": draw.randint(1, 10), "accumulation": draw.choice((1, 2))}
        job |= {"clips": draw.random() < 0.5, "activation": draw.choice(("gelu", "relu"))}
        job |= {"width": draw.choice((32, 64)), "seed": draw.randrange(10**6)}
        jobs.append((draw.choice(sizes), job))
    return jobs


def planted(precision: str, seed: int) -> list[tuple[int, dict]]:
    draw, jobs = random.Random(f"{precision} {seed}"), []
    for bug, (data, inner, needs, _) in BUGS.items():
        job = {"data": data, "inner": inner, "precision": precision, "bug": bug}
        job |= {"optimizer": draw.choice(("SGD", "AdamW")), "width": draw.choice((32, 64))}
        jobs.append((4 if data and inner else 2, job | needs | {"seed": draw.randrange(10**6)}))
    return jobs
