"""Compares text with a recorded expectation and, in accept mode, records it."""

from __future__ import annotations

import json
from pathlib import Path
from types import FrameType

import torch.distributed as dist

from disttest._config import process_context
from disttest._config.process_context import read_switch
from disttest._testing import inline_literals, source_tree
from disttest._testing.mismatch import text_diff

_HOW_TO_ACCEPT = (
    "To accept the new output, run the test with --accept or EXPECTTEST_ACCEPT=1 "
    "(under Bazel: bazel run TARGET -- --accept)"
)


def accepting() -> bool:
    return read_switch("EXPECTTEST_ACCEPT")


def check_file(actual: str, path: Path) -> None:
    _require_text(actual)
    if accepting():
        source = source_tree.locate(path)
        if _is_first_to_claim(str(source), actual) and _read(source) != actual:
            source_tree.write(source, actual.encode())
            print(f"Accepted new output in {source}")
        return
    expected = _read(path)
    if expected is None:
        raise RuntimeError(
            f"{path} does not exist (under Bazel it must be in the target's `data`). "
            f"The output was:\n\n{actual}\n\n{_HOW_TO_ACCEPT}"
        )
    _compare(expected, actual, str(path))


def check_inline(actual: str, expected: str, caller: FrameType) -> None:
    _require_text(actual)
    if not accepting():
        _compare(expected, actual, "the expectation")
        return
    place = f"{caller.f_code.co_filename}:{caller.f_lineno}"
    if _is_first_to_claim(place, actual, expected) and actual != expected:
        inline_literals.rewrite(caller, expected, actual)
        print(f"Accepted new output at {place}")


def _require_text(actual: object) -> None:
    if not isinstance(actual, str):
        raise TypeError(f"the output to compare must be a string, not {type(actual).__name__}")


def _read(path: Path) -> str | None:
    # As bytes, so that line ends are compared too.
    return path.read_bytes().decode() if path.exists() else None


def _compare(expected: str, actual: str, name: str) -> None:
    if actual != expected:
        diff = text_diff(expected, actual, "expected", "actual")
        raise AssertionError(f"the output differs from {name}:\n{diff}\n{_HOW_TO_ACCEPT}")


def _is_first_to_claim(place: str, actual: str, expected: str = "") -> bool:
    """Picks the one rank that writes. It need not be rank 0, which may never make the call."""
    if process_context.current.world is None:
        return True
    world = process_context.current.world()
    # With no count of users the store leaves its file for the ranks that come later.
    store = dist.FileStore(str(world.tmp_path / ".accepted"))
    # A helper's one call may serve many literals, so the old text is part of the key.
    key = json.dumps([place, expected])
    first_rank, first_text = json.loads(
        store.compare_set(key, "", json.dumps([world.rank, actual]))
    )
    if first_text != actual:
        diff = text_diff(first_text, actual, f"rank {first_rank}", f"rank {world.rank}")
        raise AssertionError(
            f"cannot accept two different outputs at {place}; "
            f"give each its own subname or its own call:\n{diff}"
        )
    return bool(first_rank == world.rank)
