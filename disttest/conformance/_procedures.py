"""What each collective must do, over any group and device. Every member takes a turn as root."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable

import torch
import torch.distributed as dist

from disttest.conformance._case import ConformanceCase, GroupView

# Each value is lost or changed if it passes through a narrower or differently signed type.
_BROADCAST_VALUES = {
    torch.float32: -1e-10,
    torch.float64: -1e-100,
    torch.float16: -0.1,
    torch.int8: -2,
    torch.uint8: 129,
    torch.int32: -100_000,
    torch.int64: -(10**15),
}
_LARGEST_EXACT_FLOAT32 = 2**24
# torch drives one device a process, so a rank's several tensors all lie on its own device.
_TENSORS_PER_RANK = 2


@dataclasses.dataclass(frozen=True)
class Reduction:
    """A reduce op, the values that the ranks start with, and the result."""

    op: dist.ReduceOp.RedOpType
    root_value: int
    other_value: int
    result: Callable[[int], float]
    """The outcome, given the number of members."""

    def input(self, group: GroupView, root: int) -> torch.Tensor:
        return group.cube(root + 1, self.root_value if group.rank == root else self.other_value)

    def verify(
        self, case: ConformanceCase, group: GroupView, root: int, actual: torch.Tensor
    ) -> None:
        result = self.result(len(group.members))
        # A product over many ranks is rounded, in an order that the backend chooses.
        tolerance = result * case.precision if result > _LARGEST_EXACT_FLOAT32 else None
        case.assertEqual(
            actual, group.cube(root + 1, result), tolerance, f"{self.op.name} with root {root}"
        )


SUM = Reduction(dist.ReduceOp.SUM, 2, 10, lambda members: 2 + 10 * (members - 1))
PRODUCT = Reduction(dist.ReduceOp.PRODUCT, 2, 10, lambda members: 2 * 10.0 ** (members - 1))
MIN = Reduction(dist.ReduceOp.MIN, 1010, 1, lambda members: 1)
MAX = Reduction(dist.ReduceOp.MAX, -1, 10, lambda members: 10)


def _blanks(group: GroupView, side: int) -> list[torch.Tensor]:
    return [group.cube(side, -1) for _ in group.members]


def _one_for_each_member(group: GroupView, side: int) -> list[torch.Tensor]:
    return [group.cube(side, member) for member in group.members]


def broadcast(case: ConformanceCase, group: GroupView) -> None:
    for dtype, value in _BROADCAST_VALUES.items():
        blank = -1 if dtype.is_signed else 255
        for root in group.members:
            tensor = group.cube(root + 1, value if group.rank == root else blank, dtype)
            dist.broadcast(tensor, root, group=group.handle)
            case.assertEqual(
                tensor, group.cube(root + 1, value, dtype), 0, f"{dtype} from root {root}"
            )


def reduce(case: ConformanceCase, group: GroupView, reduction: Reduction) -> None:
    for root in group.members:
        tensor = reduction.input(group, root)
        dist.reduce(tensor, root, reduction.op, group=group.handle)
        if group.rank == root:  # The others may be left with partial results.
            reduction.verify(case, group, root, tensor)


def all_reduce(case: ConformanceCase, group: GroupView, reduction: Reduction) -> None:
    for root in group.members:
        tensor = reduction.input(group, root)
        dist.all_reduce(tensor, reduction.op, group=group.handle)
        reduction.verify(case, group, root, tensor)


def scatter(case: ConformanceCase, group: GroupView) -> None:
    for root in group.members:
        parts = _one_for_each_member(group, root + 1) if group.rank == root else []
        received = group.cube(root + 1, -1)
        dist.scatter(received, parts, root, group=group.handle)
        case.assertEqual(received, group.cube(root + 1, group.rank), f"the part from root {root}")


def gather(case: ConformanceCase, group: GroupView) -> None:
    for root in group.members:
        slots = _blanks(group, root + 1) if group.rank == root else []
        dist.gather(group.cube(root + 1, group.rank), slots, root, group=group.handle)
        if group.rank == root:
            case.assertEqual(slots, _one_for_each_member(group, root + 1), f"slots of root {root}")


def all_gather(case: ConformanceCase, group: GroupView) -> None:
    for root in group.members:
        slots = _blanks(group, root + 1)
        dist.all_gather(slots, group.cube(root + 1, group.rank), group=group.handle)
        case.assertEqual(slots, _one_for_each_member(group, root + 1), f"slots of side {root + 1}")


def _copy_first_to_rest(tensors: list[torch.Tensor]) -> None:
    for tensor in tensors[1:]:
        tensor.copy_(tensors[0])


def _summed_into_first(group: GroupView, root: int) -> list[torch.Tensor]:
    tensors = [SUM.input(group, root) for _ in range(_TENSORS_PER_RANK)]
    tensors[0].add_(sum(tensors[1:]))
    return tensors


def _sum_of_several(group: GroupView, root: int) -> torch.Tensor:
    return group.cube(root + 1, _TENSORS_PER_RANK * SUM.result(len(group.members)))


def broadcast_several(case: ConformanceCase, group: GroupView) -> None:
    for root in group.members:
        expected = group.cube(root + 1, root + 1)
        tensors = [group.cube(root + 1, -1) for _ in range(_TENSORS_PER_RANK)]
        if group.rank == root:
            tensors[0].copy_(expected)
        dist.broadcast(tensors[0], root, group=group.handle)
        _copy_first_to_rest(tensors)
        case.assertEqual(tensors, [expected] * _TENSORS_PER_RANK, f"from root {root}")


def all_reduce_several(case: ConformanceCase, group: GroupView) -> None:
    for root in group.members:
        tensors = _summed_into_first(group, root)
        dist.all_reduce(tensors[0], group=group.handle)
        _copy_first_to_rest(tensors)
        expected = [_sum_of_several(group, root)] * _TENSORS_PER_RANK
        case.assertEqual(tensors, expected, f"SUM with root {root}")


def reduce_several(case: ConformanceCase, group: GroupView) -> None:
    for root in group.members:
        total = _summed_into_first(group, root)[0]
        dist.reduce(total, root, group=group.handle)
        if group.rank == root:
            case.assertEqual(total, _sum_of_several(group, root), f"SUM with root {root}")


def all_gather_several(case: ConformanceCase, group: GroupView) -> None:
    def stack_of(member: int, side: int) -> torch.Tensor:
        values = range(member * _TENSORS_PER_RANK, (member + 1) * _TENSORS_PER_RANK)
        return torch.stack([group.cube(side, value) for value in values])

    for root in group.members:
        mine = stack_of(group.rank, root + 1)
        slots = [torch.full_like(mine, -1) for _ in group.members]
        dist.all_gather(slots, mine, group=group.handle)
        values = range(len(group.members) * _TENSORS_PER_RANK)
        case.assertEqual(
            list(torch.cat(slots)),
            [group.cube(root + 1, value) for value in values],
            f"tensors of side {root + 1}",
        )
