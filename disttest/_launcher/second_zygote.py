"""Starts the interpreter for the second hash seed, so that it imports torch beside the first."""

from __future__ import annotations

from typing import TYPE_CHECKING

from disttest._config import hash_seeds
from disttest._config.options import PLUGIN_PREFIX
from disttest._launcher.arguments import Arguments
from disttest._platform.scratch import Scratch
from disttest._zygote.standalone import Recorder, spawn

if TYPE_CHECKING:
    from disttest._zygote.client import Zygote

_WORLD_SIZE = f"{PLUGIN_PREFIX}world-size="
# With one of these, this process forks no rank 1.
_WITHOUT_RANKS = ("--co", "--collect-only", "--version", "-n", f"{PLUGIN_PREFIX}single-process")


def start(
    arguments: Arguments, scratch: Scratch, recorder: Recorder | None = None
) -> dict[int | None, Zygote]:
    """By hash seed. Nothing if it seems not to be needed: it can still be started later."""
    given = arguments.for_pytest
    sizes = {each.removeprefix(_WORLD_SIZE) for each in given if each.startswith(_WORLD_SIZE)}
    if sizes == {"1"} or any(each in _WITHOUT_RANKS for each in given):
        return {}
    return {
        seed: spawn(scratch, arguments.preload, given, seed, recorder)
        for seed in hash_seeds.derived_from(hash_seeds.likely_seed())[1:]
    }
