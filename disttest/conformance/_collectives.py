"""The collectives, on the default group, a subgroup and a new group of all ranks."""

from __future__ import annotations

from disttest.conformance import _procedures as procedures
from disttest.conformance._case import ConformanceCase, Scope
from disttest.conformance._procedures import MAX, MIN, PRODUCT, SUM


class TestCollectives(ConformanceCase):
    """The cases for broadcasts, reductions, scatters and gathers."""

    def test_broadcast(self) -> None:
        self.check(Scope.WORLD, procedures.broadcast)

    def test_broadcast_group(self) -> None:
        self.check(Scope.SUB, procedures.broadcast)

    def test_broadcast_full_group(self) -> None:
        self.check(Scope.FULL, procedures.broadcast)

    def test_reduce_sum(self) -> None:
        self.check(Scope.WORLD, procedures.reduce, SUM)

    def test_reduce_product(self) -> None:
        self.check(Scope.WORLD, procedures.reduce, PRODUCT)

    def test_reduce_min(self) -> None:
        self.check(Scope.WORLD, procedures.reduce, MIN)

    def test_reduce_max(self) -> None:
        self.check(Scope.WORLD, procedures.reduce, MAX)

    def test_reduce_group_sum(self) -> None:
        self.check(Scope.SUB, procedures.reduce, SUM)

    def test_reduce_group_product(self) -> None:
        self.check(Scope.SUB, procedures.reduce, PRODUCT)

    def test_reduce_group_min(self) -> None:
        self.check(Scope.SUB, procedures.reduce, MIN)

    def test_reduce_group_max(self) -> None:
        self.check(Scope.SUB, procedures.reduce, MAX)

    def test_reduce_full_group_sum(self) -> None:
        self.check(Scope.FULL, procedures.reduce, SUM)

    def test_reduce_full_group_product(self) -> None:
        self.check(Scope.FULL, procedures.reduce, PRODUCT)

    def test_reduce_full_group_min(self) -> None:
        self.check(Scope.FULL, procedures.reduce, MIN)

    def test_reduce_full_group_max(self) -> None:
        self.check(Scope.FULL, procedures.reduce, MAX)

    def test_all_reduce_sum(self) -> None:
        self.check(Scope.WORLD, procedures.all_reduce, SUM)

    def test_all_reduce_product(self) -> None:
        self.check(Scope.WORLD, procedures.all_reduce, PRODUCT)

    def test_all_reduce_min(self) -> None:
        self.check(Scope.WORLD, procedures.all_reduce, MIN)

    def test_all_reduce_max(self) -> None:
        self.check(Scope.WORLD, procedures.all_reduce, MAX)

    def test_all_reduce_group_sum(self) -> None:
        self.check(Scope.SUB, procedures.all_reduce, SUM)

    def test_all_reduce_group_product(self) -> None:
        self.check(Scope.SUB, procedures.all_reduce, PRODUCT)

    def test_all_reduce_group_min(self) -> None:
        self.check(Scope.SUB, procedures.all_reduce, MIN)

    def test_all_reduce_group_max(self) -> None:
        self.check(Scope.SUB, procedures.all_reduce, MAX)

    def test_all_reduce_full_group_sum(self) -> None:
        self.check(Scope.FULL, procedures.all_reduce, SUM)

    def test_all_reduce_full_group_product(self) -> None:
        self.check(Scope.FULL, procedures.all_reduce, PRODUCT)

    def test_all_reduce_full_group_min(self) -> None:
        self.check(Scope.FULL, procedures.all_reduce, MIN)

    def test_all_reduce_full_group_max(self) -> None:
        self.check(Scope.FULL, procedures.all_reduce, MAX)

    def test_scatter(self) -> None:
        self.check(Scope.WORLD, procedures.scatter)

    def test_scatter_group(self) -> None:
        self.check(Scope.SUB, procedures.scatter)

    def test_scatter_full_group(self) -> None:
        self.check(Scope.FULL, procedures.scatter)

    def test_gather(self) -> None:
        self.check(Scope.WORLD, procedures.gather)

    def test_gather_group(self) -> None:
        self.check(Scope.SUB, procedures.gather)

    def test_gather_full_group(self) -> None:
        self.check(Scope.FULL, procedures.gather)

    def test_all_gather(self) -> None:
        self.check(Scope.WORLD, procedures.all_gather)

    def test_all_gather_group(self) -> None:
        self.check(Scope.SUB, procedures.all_gather)

    def test_all_gather_full_group(self) -> None:
        self.check(Scope.FULL, procedures.all_gather)

    def test_broadcast_cuda(self) -> None:
        self.require_gpu()
        self.check(Scope.WORLD, procedures.broadcast)

    def test_reduce_sum_cuda(self) -> None:
        self.require_gpu()
        self.check(Scope.WORLD, procedures.reduce, SUM)

    def test_all_reduce_sum_cuda(self) -> None:
        self.require_gpu()
        self.check(Scope.WORLD, procedures.all_reduce, SUM)

    def test_all_gather_cuda(self) -> None:
        self.require_gpu()
        self.check(Scope.WORLD, procedures.all_gather)

    def test_broadcast_multigpu(self) -> None:
        self.require_gpu()
        self.check(Scope.WORLD, procedures.broadcast_several)

    def test_all_reduce_multigpu(self) -> None:
        self.require_gpu()
        self.check(Scope.WORLD, procedures.all_reduce_several)

    def test_reduce_multigpu(self) -> None:
        self.require_gpu()
        self.check(Scope.WORLD, procedures.reduce_several)

    def test_all_gather_multigpu(self) -> None:
        self.require_gpu()
        self.check(Scope.WORLD, procedures.all_gather_several)
