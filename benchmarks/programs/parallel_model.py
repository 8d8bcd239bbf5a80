"""A small language model, and the layers with which it is split by hand. `bug` plants a fault."""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

VOCABULARY, LENGTH, HEADS, EXPERTS = 48, 12, 4, 4


class Attention(nn.Module):
    def __init__(self, width: int, is_by_head: bool) -> None:
        """The fused weight has each head's Q, K and V together, or else all of Q first."""
        super().__init__()
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.head_width, self.is_by_head = width // HEADS, is_by_head
        nn.init.zeros_(self.qkv.bias)

    def forward(self, x):
        fused = self.qkv(x)
        if self.is_by_head:
            parts = fused.unflatten(-1, (-1, 3, self.head_width)).unbind(-2)
        else:
            parts = fused.unflatten(-1, (3, -1, self.head_width)).unbind(-3)
        q, k, v = (each.transpose(1, 2) for each in parts)
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        return self.out(mixed.transpose(1, 2).flatten(2))


class Mlp(nn.Module):
    def __init__(self, width: int, activation) -> None:
        super().__init__()
        self.up, self.down = nn.Linear(width, 2 * width), nn.Linear(2 * width, width)
        self.activation = activation

    def forward(self, x):
        return self.down(self.activation(self.up(x)))


class Experts(nn.Module):
    def __init__(self, width: int, activation) -> None:
        super().__init__()
        self.router = nn.Linear(width, EXPERTS, bias=False)
        self.experts = nn.ModuleList(Mlp(width, activation) for _ in range(EXPERTS))
        self.group, self.bug = None, ""

    def split(self, group, bug: str) -> None:
        count = EXPERTS // group.size()
        self.experts = nn.ModuleList(list(self.experts)[group.rank() * count :][:count])
        self.group, self.bug = group, bug

    def forward(self, x):
        tokens = x.flatten(0, 1)
        gates, choices = self.router(tokens).softmax(-1).max(-1)
        order, counts = choices.argsort(stable=True), choices.bincount(minlength=EXPERTS)
        inputs, arriving = tokens[order], counts.clone()
        if self.group is not None:
            dist.all_to_all_single(arriving, counts, group=self.group)
            sent, got = (e.view(self.group.size(), -1).sum(1).tolist() for e in (counts, arriving))
            inputs = Exchange.apply(inputs, sent, got, self.group)
        batches = enumerate(inputs.split(arriving.tolist()))
        outputs = torch.cat([self.experts[at % len(self.experts)](each) for at, each in batches])
        if self.group is not None:
            outputs = Exchange.apply(outputs, got, sent, self.group)
        back = order if self.bug == "tokens_return_unsorted" else order.argsort()
        return (outputs[back] * gates[:, None]).view_as(x)


class Block(nn.Module):
    def __init__(self, width: int, mlp: nn.Module, is_by_head: bool) -> None:
        super().__init__()
        self.norm1, self.attention = nn.LayerNorm(width), Attention(width, is_by_head)
        self.norm2, self.mlp = nn.LayerNorm(width), mlp

    def forward(self, x):
        x = x + self.attention(self.norm1(x))
        return x + self.mlp(self.norm2(x))


class Model(nn.Module):
    def __init__(self, width: int, layers: int, inner: str, activation) -> None:
        super().__init__()
        mlp = Experts if inner == "expert" else Mlp
        self.embed = nn.Embedding(VOCABULARY, width)
        self.blocks = nn.ModuleList(
            Block(width, mlp(width, activation), inner != "megatron") for _ in range(layers)
        )
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, VOCABULARY, bias=False)
        nn.init.normal_(self.embed.weight, std=width**-0.5)
        if inner == "pipeline":
            self.head.weight = self.embed.weight

    def forward(self, tokens):
        x = self.embed(tokens)
        for block in self.blocks:
            x = block(x)
        return self.head(self.norm(x))


class Exchange(torch.autograd.Function):
    @staticmethod
    def forward(context, x, sent, got, group):
        context.back = got, sent, group
        result = x.new_empty(sum(got), x.shape[1])
        dist.all_to_all_single(result, x.contiguous(), got, sent, group=group)
        return result

    @staticmethod
    def backward(context, gradient):
        return Exchange.apply(gradient, *context.back), None, None, None


class Sum(torch.autograd.Function):
    """Sums over one group in the forward pass, and over another in the backward pass."""

    @staticmethod
    def forward(context, x, forward_group, backward_group):
        context.group, x = backward_group, x.contiguous().clone()
        if forward_group is not None:
            dist.all_reduce(x, group=forward_group)
        return x

    @staticmethod
    def backward(context, gradient):
        return Sum.apply(gradient, context.group, None), None, None


def shard(whole, group, dim: int, blocks: int = 1) -> nn.Parameter:
    parts = (each.chunk(group.size(), dim)[group.rank()] for each in whole.detach().chunk(blocks))
    parameter = nn.Parameter(torch.cat(list(parts)))
    parameter.is_shard = True
    return parameter


class Columns(nn.Module):
    def __init__(self, whole: nn.Linear, group, bug: str, blocks: int = 1) -> None:
        super().__init__()
        blocks = 1 if bug == "qkv_split_in_one_piece" else blocks
        self.weight, self.bias = (shard(each, group, 0, blocks) for each in whole.parameters())
        self.group = None if bug == "no_sum_in_backward" and blocks == 1 else group

    def forward(self, x):
        return F.linear(Sum.apply(x, None, self.group), self.weight, self.bias)


class Rows(nn.Module):
    def __init__(self, whole: nn.Linear, group, bug: str) -> None:
        super().__init__()
        self.weight, self.bias = shard(whole.weight, group, 1), whole.bias
        self.bias_count = group.size() if bug == "bias_added_on_each_rank" else 1
        self.groups = {
            "no_sum_in_forward": (None, None),
            "sum_in_both_passes": (group, group),
            "sum_over_the_wrong_group": (dist.group.WORLD, None),
        }.get(bug, (group, None))

    def forward(self, x):
        return Sum.apply(F.linear(x, self.weight), *self.groups) + self.bias * self.bias_count


class Words(nn.Module):
    def __init__(self, whole: nn.Embedding, group, bug: str) -> None:
        super().__init__()
        self.weight, self.group = shard(whole.weight, group, 0), group
        self.end = len(self.weight) + (bug == "embedding_mask_off_by_one")

    def forward(self, tokens):
        own = tokens - self.group.rank() * len(self.weight)
        vectors = F.embedding(own.clamp(0, len(self.weight) - 1), self.weight)
        return Sum.apply(vectors * ((own >= 0) & (own < self.end))[..., None], self.group, None)


def split_as_megatron(model: Model, group, bug: str) -> None:
    """A bug is in the last block alone, so that a report can name the wrong one."""
    model.embed = Words(model.embed, group, bug)
    for block in model.blocks:
        own = bug if block is model.blocks[-1] else ""
        attention, mlp = block.attention, block.mlp
        attention.qkv = Columns(attention.qkv, group, own, blocks=3)
        attention.out = Rows(attention.out, group, "")
        mlp.up, mlp.down = Columns(mlp.up, group, own), Rows(mlp.down, group, own)
