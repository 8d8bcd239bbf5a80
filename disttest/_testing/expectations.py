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
_BOM = "\ufeff"
_VISIBLE = str.maketrans({"\r": "\\r", _BOM: "\\ufeff"})


def accepting() -> bool:
    return read_switch("EXPECTTEST_ACCEPT")


def check_file(actual: str, path: Path) -> None:
    _require_text(actual)
    if accepting():
        source = source_tree.locate(path)
        content = actual.encode()
        is_stored = source.exists() and source.read_bytes() == content
        if _is_first_to_claim(str(source), actual) and not is_stored:
            source_tree.write(source, content)
            print(f"Accepted new output in {source}")
        return
    if not path.exists():
        raise RuntimeError(
            f"{path} does not exist (under Bazel it must be in the target's `data`). "
            f"The output was:\n\n{actual}\n\n{_HOW_TO_ACCEPT}"
        )
    _compare(_without_editor_changes(_read(path), actual), actual, str(path))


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


def _read(path: Path) -> str:
    try:
        return path.read_bytes().decode()  # Text mode would turn each "\r" into "\n".
    except UnicodeDecodeError as error:
        raise RuntimeError(
            f"{path} is not UTF-8 ({error.reason} at byte {error.start}): save it as UTF-8. "
            f"{_HOW_TO_ACCEPT}"
        ) from None


def _without_editor_changes(stored: str, actual: str) -> str:
    """Drops the BOM and the CRLF that an editor or git may add, unless the output has them too."""
    if not actual.startswith(_BOM):
        stored = stored.removeprefix(_BOM)
    # Saving changes every line end, so mixed ones belong to the expectation.
    if stored.count("\r\n") == stored.count("\n") and "\r\n" not in actual:
        stored = stored.replace("\r\n", "\n")
    return stored


def _compare(expected: str, actual: str, name: str) -> None:
    if actual != expected:
        diff = text_diff(expected, actual, "expected", "actual").translate(_VISIBLE)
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
