"""Trains that model with each kind of parallelism, correctly or with one planted bug."""

import contextlib
import dataclasses

import parallel_model
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe
from torch.distributed.tensor import DTensor, Replicate, Shard, init_device_mesh
from torch.distributed.tensor import parallel as tensor_parallel

import disttest

BATCH = 16


@dataclasses.dataclass(frozen=True)
class Job:
    data: str = ""
    """ddp, fsdp, hsdp, by_hand or zero."""
    inner: str = ""
    """tensor, sequence, megatron, pipeline or expert."""
    precision: str = "float32"
    """Or bfloat16, or mixed."""
    optimizer: str = "AdamW"
    steps: int = 3
    accumulation: int = 1
    clips: bool = False
    activation: str = "gelu"
    width: int = 32
    layers: int = 2
    seed: int = 0
    bug: str = ""


class Lamb(torch.optim.Optimizer):
    """Scales each step by the norms of the weight and its gradient, or wrongly of their shards."""

    def __init__(self, parameters, lr: float, is_local: bool) -> None:
        super().__init__(parameters, {"lr": lr})
        self.read = DTensor.to_local if is_local else DTensor.full_tensor

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for each in group["params"]:
                weight, gradient = (float(self.read(one).norm()) for one in (each, each.grad))
                each.sub_(each.grad, alpha=group["lr"] * weight / max(gradient, 1e-3))


class Trainer:
    def __init__(self, world, job: Job) -> None:
        self.job, self.size = job, world.size
        self.bug = job.bug if world.size > 1 else ""
        inner = 1 if not job.inner else min(2, world.size) if job.data else world.size
        self.mesh = init_device_mesh("cpu", (world.size // inner, inner), mesh_dim_names=("d", "i"))
        self.outer, self.inner = self.mesh.get_group("d"), self.mesh.get_group("i")
        self.feeders = dist.group.WORLD if job.inner == "expert" else self.outer
        torch.manual_seed(job.seed + world.rank * (self.bug == "a_seed_for_each_rank"))
        model = parallel_model.Model(job.width, job.layers, job.inner, getattr(F, job.activation))
        self.model = model.to(torch.bfloat16 if job.precision == "bfloat16" else torch.float32)
        self.schedule, self.tied, self.count = None, None, 1
        stale = list(model.parameters())
        if inner > 1:
            self._split_model(model)
        self._split_data()
        self.parameters = list(self.model.parameters())
        held = stale if self.bug == "optimizer_made_before_the_split" else self.parameters
        self.optimizer = self._optimizer(
            held[world.rank :: world.size] if job.data == "zero" else held
        )
        self.scheduler = torch.optim.lr_scheduler.LambdaLR(self.optimizer, lambda step: 0.9**step)

    def _split_model(self, model) -> None:
        if self.job.inner == "megatron":
            parallel_model.split_as_megatron(model, self.inner, self.bug)
        elif self.job.inner == "expert":
            for block in model.blocks:
                block.mlp.split(self.inner, self.bug if block is model.blocks[-1] else "")
                for each in block.mlp.experts.parameters():
                    each.is_shard = True
        elif self.job.inner == "pipeline":
            first, *others = model.blocks
            layers = [(model.embed, first), (*others, model.norm, model.head)][self.inner.rank()]
            self.model, self.tied = nn.Sequential(*layers), model.embed.weight
            for each in self.model.parameters():
                each.is_shard = each is not self.tied
            stage = PipelineStage(
                self.model, self.inner.rank(), 2, torch.device("cpu"), group=self.inner
            )
            self.schedule = ScheduleGPipe(stage, 2, loss_fn=self._loss, scale_grads=False)
        else:
            tensor_parallel.parallelize_module(model, self.mesh["i"], self._plan())

    def _plan(self) -> dict:
        columns, rows = tensor_parallel.ColwiseParallel, tensor_parallel.RowwiseParallel
        between = Shard(1) if self.job.inner == "sequence" else Replicate()
        plan = {
            "embed": rows(input_layouts=Replicate(), output_layouts=between),
            "head": columns(input_layouts=between, output_layouts=Replicate()),
        }
        for first, second in (("attention.qkv", "attention.out"), ("mlp.up", "mlp.down")):
            plan[f"blocks.*.{first}"] = columns(input_layouts=between)
            plan[f"blocks.*.{second}"] = rows(output_layouts=between)
        if self.job.inner == "sequence":
            norms = ("blocks.*.norm1", "blocks.*.norm2", "norm")
            plan |= dict.fromkeys(norms, tensor_parallel.SequenceParallel())
        return plan

    def _split_data(self) -> None:
        if self.job.data == "ddp":
            self.model = nn.parallel.DistributedDataParallel(self.model, process_group=self.outer)
        elif self.job.data in ("fsdp", "hsdp"):
            mesh = self.mesh["d"]
            if self.job.data == "hsdp":
                shape = (min(2, self.size), max(1, self.size // 2))
                mesh = init_device_mesh("cpu", shape, mesh_dim_names=("copies", "shards"))
            dtype = torch.bfloat16 if self.job.precision == "mixed" else None
            for each in (*self.model.blocks, self.model):
                fully_shard(each, mesh=mesh, mp_policy=MixedPrecisionPolicy(dtype, torch.float32))

    def _optimizer(self, parameters):
        scale = self.size if self.bug == "rate_times_world_size" else 1
        if self.job.optimizer == "Lamb":
            return Lamb(parameters, 0.05, self.bug == "optimizer_takes_local_norms")
        if self.job.optimizer == "SGD":
            return torch.optim.SGD(parameters, 0.1 * scale, momentum=0.9)
        return torch.optim.AdamW(parameters, 3e-3 * scale)

    def _loss(self, logits, labels):
        total = F.cross_entropy(logits.float().flatten(0, 1), labels.flatten(), reduction="sum")
        return total / self.count / (2 if self.bug == "loss_divided_by_microbatches" else 1)

    def _backward(self, tokens, labels):
        """Returns this rank's loss, if it has one."""
        casts = self.job.precision == "mixed" and self.job.data not in ("fsdp", "hsdp")
        with torch.autocast("cpu", torch.bfloat16, enabled=casts and self.job.inner != "pipeline"):
            if self.schedule is None:
                loss = self._loss(self.model(tokens), labels)
        if self.schedule is None:
            loss.backward()
            return loss.detach()
        if self.inner.rank() == 0:
            return self.schedule.step(tokens)
        self.schedule.step(target=labels, losses=(losses := []))
        return sum(losses).detach()

    def step(self, number: int, tokens, labels) -> None:
        rank, size = self.feeders.rank(), self.feeders.size()
        self.count = (labels >= 0).sum() / size
        start = rank * BATCH // size - rank * (self.bug == "shares_overlap")
        tokens, labels = (each[start:][: BATCH // size] for each in (tokens, labels))
        if self.bug == "loss_averaged_per_rank":
            self.count = (labels >= 0).sum()
        self.optimizer.zero_grad()
        self.model.zero_grad()
        pairs = list(zip(*(e.chunk(self.job.accumulation) for e in (tokens, labels)), strict=True))
        losses = []
        for pair in pairs:
            syncs = pair is pairs[-1] and self.bug != "last_pass_under_no_sync"
            with (
                contextlib.nullcontext()
                if syncs or self.job.data != "ddp"
                else self.model.no_sync()
            ):
                losses.append(self._backward(*pair))
        if losses[0] is not None:
            loss = sum(losses)
            if self.bug != "metric_of_one_rank":
                dist.all_reduce(loss := loss / size, group=self.feeders)
            disttest.track(loss=loss)
        if self.job.clips and self.bug == "clipping_before_the_sum":
            self._clip()
        self._reduce()
        if self.job.clips and self.bug != "clipping_before_the_sum":
            self._clip()
        if not (self.bug == "a_rank_skips_a_step" and number == rank == 1):
            self.optimizer.step()
        for _ in range(self.size if self.bug == "scheduler_steps_for_each_rank" else 1):
            self.scheduler.step()
        for at, each in enumerate(self.parameters if self.job.data == "zero" else ()):
            if not (self.bug == "last_update_not_broadcast" and each is self.parameters[-1]):
                dist.broadcast(each.detach(), at % self.size)

    def _reduce(self) -> None:
        job, bug = self.job, self.bug
        if self.tied is not None and bug != "tied_gradient_not_summed":
            dist.all_reduce(self.tied.grad, group=self.inner)
        for name, each in self.model.named_parameters():
            is_expert = ".experts." in name
            if bug == "norm_gradient_not_summed" and name == "blocks.0.norm2.weight":
                each.grad = DTensor.from_local(each.grad.to_local(), self.mesh["i"], [Replicate()])
            is_left_out = {
                "a_gradient_not_averaged": name == "blocks.0.mlp.up.weight",
                "router_gradient_not_averaged": ".router." in name,
            }.get(bug)
            if (job.data in ("by_hand", "zero") or job.inner == "expert") and not is_left_out:
                dist.all_reduce(each.grad, group=self.outer if is_expert else self.feeders)
                is_miscounted = is_expert and bug == "expert_gradient_divided_by_copies"
                if bug != "gradients_summed_not_averaged":
                    each.grad /= (self.outer if is_miscounted else self.feeders).size()

    def _clip(self, most: float = 0.2) -> None:
        if not self.job.inner and self.bug != "clipping_by_local_norm":
            nn.utils.clip_grad_norm_(self.parameters, most)
            return
        total = torch.zeros(())
        for each in self.parameters:
            gradient = each.grad
            if isinstance(gradient, DTensor):
                is_local = self.bug == "clipping_by_local_norm"
                gradient = gradient.to_local() if is_local else gradient.full_tensor()
            is_split = getattr(each, "is_shard", False) or self.bug == "norm_counts_copies_twice"
            total += gradient.float().square().sum() / (1 if is_split else self.inner.size())
        if self.bug != "clipping_of_each_stage":
            dist.all_reduce(total, group=self.inner)
        for each in self.parameters:
            each.grad.mul_(min(1.0, most / float(total.sqrt())))


def train(world, job: Job) -> None:
    trainer = Trainer(world, job)
    source = torch.Generator().manual_seed(job.seed)
    for number in range(job.steps):
        shape = BATCH, parallel_model.LENGTH
        tokens = torch.randint(parallel_model.VOCABULARY, shape, generator=source)
        labels = (tokens + tokens.roll(1, 1) % 2) % parallel_model.VOCABULARY
        labels[: BATCH // 4, 3:] = -100
        trainer.step(number, tokens, labels)
