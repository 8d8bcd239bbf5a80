"""What it means that a frame is in one of torch's files."""

from __future__ import annotations

import os

from torch.distributed import distributed_c10d

C10D = distributed_c10d.__file__
_DISTRIBUTED_FOLDER = os.path.dirname(C10D) + os.sep
_DDP = ("torch/autograd/graph.py", "torch/nn/parallel/distributed.py")
_OPERATORS = "torch/_ops.py"


def is_distributed(path: str) -> bool:
    return path.startswith(_DISTRIBUTED_FOLDER)


def is_public_function(path: str) -> bool:
    """Whether it holds the public functions of torch.distributed, or their decorators."""
    return path.endswith(("distributed_c10d.py", "c10d_logger.py"))


def calls_operators(path: str) -> bool:
    """Whether a collective that is issued from it is a functional one, or passes a mode."""
    return path.endswith(_OPERATORS)


def wraps_modes(path: str) -> bool:
    return path.endswith(("torch/_compile.py", "torch/_dynamo/eval_frame.py", "utils/_stats.py"))


def calls_ddp(path: str) -> bool:
    """Whether DDP's C++ is called from it."""
    return path.endswith(_DDP)


def may_wait_natively(path: str) -> bool:
    """Whether torch's C++ waits there for collectives that it has issued itself."""
    others = ("torch/distributed/utils.py", "torch/distributed/_functional_collectives.py")
    return path.endswith((*_DDP, _OPERATORS, *others))
