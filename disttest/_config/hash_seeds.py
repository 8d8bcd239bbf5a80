"""The seeds of the ranks' string hashes. An interpreter keeps the one that it starts with.

The command imports this before anything else, so it imports nothing that takes time.
"""

import os
import sys

_VARIABLE = "PYTHONHASHSEED"
_MARK = "DISTTEST_CHOSE_HASH_SEED"
# Each takes an interpreter that imports torch, and two are enough for the ranks to disagree.
_COUNT = 2
DEFAULT_SEED = 1234
# Read before the user's code runs: some sets the variable, which changes nothing in a real job.
_IS_USERS = os.environ.get(_VARIABLE, "") not in ("random", "") and _MARK not in os.environ

own: int | None = None
"""That of this interpreter, if disttest has chosen it."""


def derived_from(seed: int) -> tuple[int | None, ...]:
    """Ranks take them in turn. None leaves the choice to the user's own PYTHONHASHSEED."""
    if _IS_USERS:
        return (None,)
    # From 1, since 0 turns the hashes' randomness off.
    return tuple((seed * _COUNT + at) * 2654435761 % (2**32 - 1) + 1 for at in range(_COUNT))


def variables(hash_seed: int | None) -> dict[str, str]:
    """Those for a new interpreter, which must call `adopt`."""
    return {} if hash_seed is None else {_VARIABLE: str(hash_seed), _MARK: "1"}


def adopt() -> None:
    """Takes the variables away again: a program that a test starts has random hashes as usual."""
    global own
    if os.environ.pop(_MARK, None):
        own = int(os.environ.pop(_VARIABLE))


def likely_seed() -> int:
    """The run's --seed, before the options are read. A wrong guess only costs time."""
    words = [part for word in sys.argv[1:] for part in word.split("=", 1)]
    if words[:1] == ["run"]:  # A --seed after the script is the script's.
        ends = (at for at, word in enumerate(words) if word in ("--", "-m") or word[-3:] == ".py")
        del words[next(ends, len(words)) :]
    given = [words[at] for at in range(1, len(words)) if words[at - 1] == "--seed"]
    bazels = [os.environ.get(name, "") for name in ("TEST_RUN_NUMBER", "TEST_RANDOM_SEED")]
    return int([str(DEFAULT_SEED), *filter(str.isdecimal, [*bazels, *given])][-1])


def restart_with_first() -> None:
    """Replaces this process with one that has the first seed, so that a rerun has the same."""
    adopt()
    if own is None and (first := derived_from(likely_seed())[0]) is not None:
        arguments = [sys.executable, *sys.orig_argv[1:]]
        os.execve(sys.executable, arguments, os.environ | variables(first))
