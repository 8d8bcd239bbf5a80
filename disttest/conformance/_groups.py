"""Identity, and the life cycle of groups."""

from __future__ import annotations

import torch.distributed as dist

from disttest import _backends
from disttest.conformance._case import ConformanceCase, Scope

_NO_SUCH_GROUP = "Invalid process group specified"


class TestGroups(ConformanceCase):
    """The cases for ranks, backends and the life of a group."""

    @property
    def _backend_name(self) -> str:
        return _backends.torch_name(self.world.backend).lower()

    def _check_destroy(self, scope: Scope) -> None:
        group = self.make_group(scope)
        self.sync()
        dist.destroy_process_group(group.handle)
        with self.assertRaises(ValueError):
            dist.get_backend(group.handle)
        self.assertEqual(dist.get_world_size(), self.world.size, "the default group must remain")
        self.sync()

    def test_get_rank(self) -> None:
        ranks = [int(rank) for rank in self.exchange(str(dist.get_rank()))]
        self.assertEqual(ranks, list(range(self.world.size)))

    def test_get_backend(self) -> None:
        self.assertEqual(dist.get_backend(), self._backend_name)
        pair = self.make_group(Scope.PAIR)
        if self.rank in pair.members:
            self.assertEqual(dist.get_backend(pair.handle), self._backend_name)
        else:
            with self.assertRaisesRegex(ValueError, _NO_SUCH_GROUP):
                dist.get_backend(pair.handle)
        self.release(pair)

    def test_Backend_enum_class(self) -> None:
        for spelling in (self._backend_name, self._backend_name.upper()):
            self.assertEqual(dist.Backend(spelling), self._backend_name)
        for not_a_name in (None, 3, ["gloo"]):
            with self.assertRaises(ValueError):
                dist.Backend(not_a_name)  # type: ignore[arg-type]

    def test_destroy_group(self) -> None:
        self._check_destroy(Scope.PAIR)

    def test_get_rank_size_group(self) -> None:
        pair = self.make_group(Scope.PAIR)
        expected = (pair.members.index(self.rank), 2) if self.rank in pair.members else (-1, -1)
        self.assertEqual((dist.get_rank(pair.handle), dist.get_world_size(pair.handle)), expected)
        self.release(pair)

    def test_destroy_full_group(self) -> None:
        self._check_destroy(Scope.FULL)

    def test_get_rank_size_full_group(self) -> None:
        full = self.make_group(Scope.FULL)
        self.assertEqual(dist.get_world_size(full.handle), dist.get_world_size())
        self.assertEqual(dist.get_rank(full.handle), dist.get_rank())
        self.release(full)
