"""Reads from the stack whose a file operation is, and whether it waits or asserts."""

from __future__ import annotations

import dis
import functools
import itertools
import re
from collections.abc import Iterator
from types import CodeType, FrameType
from typing import NamedTuple

from disttest._observer.files.statements import statements_in
from disttest._platform import frames
from disttest._platform.loops import loops_of
from disttest._platform.ownership import Owner, name_in_library, owner_of
from disttest._trace.calls import Site

# Libraries let processes share these files, and have their own ways to make that safe.
_CACHE_CODE = re.compile(
    r"(?!.* (download_url_to_file|load_from_disk)$)"
    r"(torch/(_inductor|_dynamo|_functorch|hub|utils/cpp_extension)|triton|kernels|numba"
    r"|huggingface_hub/(file_download|_snapshot_download|_local_folder|utils/)"
    r"|transformers/dynamic_module_utils|datasets/(builder|load|download)"
    r"|matplotlib/font_manager|hypothesis|coverage|wandb|mlflow)\b|.*cache"
)
_LOCK_CODE = re.compile(r"(filelock|portalocker|fasteners)/")
_WORK = re.compile(r"backward|save\w*|dump|write_(text|bytes)")
_HOOKS = "disttest._observer."
_ASSERTION = re.compile(r"LOAD_ASSERTION_ERROR|\bAssertionError\b|(ATTR|METHOD) .*\bassert")
_LOOK = re.compile(r"^LOAD_(?!CONST).*\b(l?exists|is_?(file|dir|link|symlink)|stat|getsize)\b")
# These look at a path for their own ends, and their caller learns nothing of it.
_PRIVATE_LOOKS = ("shutil", "linecache", "tokenize")
# A loop that waits may be so many calls out from the look, and have so many lines.
_DEEPEST_POLL = 4
_DEEPEST_TRY = 2
_LONGEST_BUSY_LOOP = 8
_LONGEST_SLEEPING_LOOP = 40


class Caller(NamedTuple):
    """The code that makes a file operation."""

    innermost: FrameType
    frame: FrameType
    """The innermost that is not the standard library's."""
    is_lock: bool

    @property
    def site(self) -> Site:
        """In a library's own thread, the library's line."""
        path, line = self.frame.f_code.co_filename, self.frame.f_lineno
        return frames.site_of(self.frame) or Site(name_in_library(path), line)

    @property
    def learns_nothing(self) -> bool:
        for frame in frames.outward(self.innermost):
            if frame is self.frame:
                break
            if frame.f_code.co_name in ("realpath", "resolve"):
                return True
        return self.innermost.f_globals.get("__name__") in _PRIVATE_LOOKS

    @property
    def globs(self) -> bool:
        """Whether a folder that is missing counts as empty."""
        module, function = self.innermost.f_globals.get("__name__"), self.innermost.f_code.co_name
        return module in ("glob", "os") or (module, function) == ("pathlib", "_scandir")

    @property
    def picks(self) -> bool:
        """Whether it wants only certain of the paths that it finds."""
        path = self.frame.f_code.co_filename
        is_users = owner_of(path) is Owner.USER
        return is_users and self.frame.f_lineno in statements_in(path).picked_from

    @property
    def goes_through_listing(self) -> bool:
        """Whether it takes the files that a folder has, as a merge or a copy does."""
        module = self.innermost.f_globals.get("__name__")
        if module in ("shutil", "tarfile"):
            return self.innermost.f_code.co_name in ("copytree", "add")
        path = self.frame.f_code.co_filename
        # A glob is recorded with its pattern, but os.walk only by its listings.
        is_users = owner_of(path) is Owner.USER and (module == "os" or not self.globs)
        return is_users and self.frame.f_lineno in statements_in(path).iterated and not self.picks

    @property
    def asserts(self) -> bool:
        code = self.frame.f_code
        return owner_of(code.co_filename) is Owner.USER and self.frame.f_lineno in _assertions(code)

    @property
    def guards(self) -> bool:
        path = self.frame.f_code.co_filename
        return owner_of(path) is Owner.USER and self.frame.f_lineno in statements_in(path).guards

    @property
    def tolerates_absence(self) -> bool:
        return any(
            frame.f_lineno in statements_in(frame.f_code.co_filename).tolerant
            for frame in itertools.islice(self._users_frames(), _DEEPEST_TRY)
        )

    def polls(self, is_look: bool) -> bool:
        """Read from the code, since a wait whose first look succeeds is a wait too."""
        nearest = frames.outward(self.frame), self._users_frames()
        for frame in (each for some in nearest for each in itertools.islice(some, _DEEPEST_POLL)):
            code = frame.f_code
            is_own = owner_of(code.co_filename) not in (Owner.HARNESS, Owner.PYTHON)
            if is_own and frame.f_lineno in _waiting_lines(code, is_look):
                return True
        return self.is_lock

    def _users_frames(self) -> Iterator[FrameType]:
        outward = frames.up_to_harness(self.frame)
        return (each for each in outward if owner_of(each.f_code.co_filename) is Owner.USER)


def caller_at(innermost: FrameType | None) -> Caller | None:
    """None for the operations of the harness, of imports and of libraries' caches."""
    first, is_lock = None, False
    while innermost is not None and "__passes_calls_on__" in innermost.f_globals:
        innermost = innermost.f_back  # A feature has wrapped the same function once more.
    for frame in frames.outward(innermost):
        code = frame.f_code
        owner = owner_of(code.co_filename)
        if owner is Owner.HARNESS or code.co_filename.startswith("<frozen importlib"):
            # A library's call may pass through a hook of disttest's, as in a backward pass.
            if first is None or not frame.f_globals.get("__name__", "").startswith(_HOOKS):
                return None
        elif owner is not Owner.PYTHON:
            first = first or frame
            if owner is Owner.USER:
                break
            is_cache, locks = _purpose(code.co_filename, code.co_name)
            if is_cache:
                return None
            is_lock |= locks
    return Caller(innermost, first, is_lock) if innermost and first else None


@functools.lru_cache(4096)
def _purpose(path: str, function: str) -> tuple[bool, bool]:
    """Whether a library's function keeps a cache, and whether it keeps a lock."""
    name = f"{name_in_library(path)} {function}".lower()
    return bool(_CACHE_CODE.match(name)), bool(_LOCK_CODE.match(name))


@functools.lru_cache(1024)
def _assertions(code: CodeType) -> frozenset[int]:
    """The lines that assert, and that look at a path by name."""
    words = [(_line(each), f"{each.opname} {each.argrepr}") for each in dis.get_instructions(code)]
    asserting = {line for line, word in words if _ASSERTION.search(word)}
    return frozenset(line for line, word in words if line in asserting and _LOOK.search(word))


@functools.lru_cache(1024)
def _waiting_lines(code: CodeType, is_look: bool) -> frozenset[int]:
    """The lines of each loop that sleeps, and of each short `while` loop.

    One that also trains or saves may look for its next task, but does not wait by reading. Nor
    does one that never sleeps, unless the read may end it.
    """
    found = set[int]()
    for loop in loops_of(code):
        names = set(map(_name, loop.instructions))
        lines = set(map(_line, loop.instructions)) - {0}
        sleeps = any("sleep" in name for name in names)
        longest = _LONGEST_SLEEPING_LOOP if sleeps else _LONGEST_BUSY_LOOP * loop.is_while
        if len(lines) <= longest and (is_look or not any(map(_WORK.fullmatch, names))):
            is_any = is_look or sleeps
            found |= lines if is_any else lines & statements_in(code.co_filename).deciding
    return frozenset(found)


def _line(instruction: dis.Instruction) -> int:
    return (instruction.positions and instruction.positions.lineno) or 0


def _name(instruction: dis.Instruction) -> str:
    return instruction.argval if instruction.opcode in dis.hasname else ""
