"""The cases on a backend with a planted fault, and the GPU cases' procedures on CPU tensors."""

from unittest import mock

import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from disttest import conformance


class Planted:
    def require_gpu(self):
        """Lets the GPU cases run, on the CPU."""

    def plant(self, name, wrapper):
        real = getattr(dist, name)
        self.enter_context(
            mock.patch.object(dist, name, lambda *args, **kwargs: wrapper(real, *args, **kwargs))
        )


class TestHealthy(Planted, conformance.TestCollectives):
    pass


class TestWrongReduction(Planted, conformance.TestCollectives):
    def setUp(self):
        super().setUp()

        def wrong(op):
            return dist.ReduceOp.MAX if op == dist.ReduceOp.SUM else dist.ReduceOp.SUM

        def reduce(real, tensor, root, op=dist.ReduceOp.SUM, **options):
            real(tensor, root, wrong(op), **options)

        def all_reduce(real, tensor, op=dist.ReduceOp.SUM, **options):
            real(tensor, wrong(op), **options)

        self.plant("reduce", reduce)
        self.plant("all_reduce", all_reduce)


class TestCorruptElement(Planted, conformance.TestCollectives, conformance.TestPointToPoint):
    """The last element of what the last rank receives is off by one."""

    def setUp(self):
        super().setUp()

        def corrupting(position):
            def call(real, *args, **options):
                result = real(*args, **options)
                output = args[position]
                for tensor in output[-1:] if isinstance(output, list) else [output]:
                    tensor.view(-1)[-1] += 1
                return result

            return call

        if self.rank == self.world.size - 1:
            for name in ("broadcast", "reduce", "all_reduce", "scatter", "all_gather", "recv"):
                self.plant(name, corrupting(0))
            self.plant("gather", corrupting(1))

    def test_irecv(self):
        # Here the last rank only sends.
        if self.rank == self.world.size - 1:
            self.plant("send", lambda real, tensor, receiver: real(tensor + 1, receiver))
        super().test_irecv()


class TestBarrierThatDoesNotWait(Planted, conformance.TestBarrier):
    def setUp(self):
        super().setUp()
        self.plant("barrier", lambda real, *args, **options: None)


class TestGradientsNotShared(conformance.TestDataParallel):
    def setUp(self):
        super().setUp()
        real = DistributedDataParallel.forward

        def forward(model, inputs):
            with model.no_sync():
                return real(model, inputs)

        self.enter_context(mock.patch.object(DistributedDataParallel, "forward", forward))
