"""Output of every kind, at world size 2."""

import ctypes
import logging
import os
import sys
import warnings

import pytest
import torch
import torch.distributed as dist

MARKUP = "<script>alert(1)</script> & ]]> \x1b \x00"


def test_quiet_predecessor():
    print("from the predecessor")


def test_prints(world):
    print(f"python {world.rank}")
    print(f"stderr {world.rank}", file=sys.stderr)
    ctypes.CDLL(None).printf(b"c %d\n", world.rank)
    logging.getLogger("model").warning("logged %d", world.rank)
    warnings.warn("the same on both", DeprecationWarning, stacklevel=1)
    dist.barrier()
    assert world.rank == 0


def test_prints_and_crashes(world):
    if world.rank == 1:
        ctypes.CDLL(None).puts(b"last words")
        os.abort()


def test_huge_and_not_utf8(world):
    os.write(1, b"start \xff\xfe\n" + b"x" * 5_000_000 + b"\nend\n")
    raise ValueError("\udcff" + "y" * 1_000_000)


def test_capture_fixtures(capsys, world):
    print(world.rank)
    assert capsys.readouterr().out == f"{world.rank}\n"


@pytest.mark.parametrize("propagates", [False, True, False])
def test_caplog_sees_each_record_once(caplog, propagates):
    logger = logging.getLogger("switched")
    logger.warning("under the last test's setting")
    assert caplog.messages == ["under the last test's setting"]
    logger.propagate = propagates


@pytest.mark.parametrize("text", [MARKUP], ids=["<b>"])
def test_markup(world, text):
    print(text)
    for _ in range(20):
        dist.all_reduce(torch.ones(1))
    if world.rank == 1:
        raise ValueError(text)
    dist.barrier()
