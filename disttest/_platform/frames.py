"""Finds the user's line, and the call chain that led from it, in a stack."""

from __future__ import annotations

import itertools
import os
import traceback
from collections.abc import Iterable, Iterator
from types import FrameType
from typing import NamedTuple

from disttest._platform.ownership import Owner, name_in_library, owner_of
from disttest._trace.calls import Chain, Frame, Site

_USER_FRAMES_SHOWN = 3
_LIBRARY_FRAMES_SHOWN = 2
_USER, _HARNESS = Owner.USER, Owner.HARNESS  # An enum's attributes are slow to look up.
_START_FOLDER = os.getcwd() + os.sep
_FORK_POINT = os.path.join(os.path.dirname(os.path.dirname(__file__)), "_zygote", "fork_point.py")
# A row names the operation already, so these would add nothing to it.
_OPERATION_FILES = ("distributed_c10d.py", "c10d_logger.py", f"torch{os.sep}_ops.py")
_WRAPPER_WORDS = ("wrap", "inner", "decorat", "<")


class StackFrame(NamedTuple):
    """A frame of a stack, whether it is live, in a traceback or in a dump."""

    path: str
    line: int
    function: str


def site(path: str, line: int, via: str = "") -> Site:
    return Site(path.removeprefix(_START_FOLDER), line, via)


def outward(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back


def places_of(frame: FrameType | None) -> Iterator[StackFrame]:
    """Innermost first, as all stacks are here."""
    return (_place(each, each.f_lineno or 0) for each in outward(frame))


def up_to_harness(frame: FrameType | None) -> Iterator[FrameType]:
    """Like `outward`, but without pytest's many frames around the user's code."""
    is_past_user = False
    while frame is not None:
        owner = owner_of(frame.f_code.co_filename)
        if is_past_user and owner is _HARNESS:
            return
        is_past_user |= owner is _USER
        yield frame
        frame = frame.f_back


def places_of_call(frame: FrameType | None) -> list[StackFrame]:
    """All of `places_of` that bear on a chain."""
    return [_place(each, each.f_lineno or 0) for each in up_to_harness(frame)]


def places_of_exception(error: BaseException) -> list[StackFrame]:
    return list(itertools.starmap(_place, traceback.walk_tb(error.__traceback__)))[::-1]


def within_test(places: Iterable[StackFrame]) -> list[StackFrame]:
    """Leaves out the harness, and what started the run."""
    inside = itertools.takewhile(lambda place: place.path != _FORK_POINT, places)
    return [place for place in inside if owner_of(place.path) is not Owner.HARNESS]


def user_site(places: Iterable[StackFrame]) -> Site | None:
    """The innermost line of the user's own, with the library function that it called."""
    return site_in(chain(places))


def site_in(links: Chain) -> Site | None:
    own = [link.site for link in links if link.is_users]
    return own[-1]._replace(via=via(links)) if own else None


def via(links: Chain) -> str:
    """Such as `accelerate's Accelerator.gather`, for the first library function in the chain."""
    if (called := next((link for link in links if not link.is_users), None)) is None:
        return ""
    return f"{called.site.path.partition(os.sep)[0].removesuffix('.py')}'s {called.function}"


def site_of(frame: FrameType | None) -> Site | None:
    return user_site(places_of(frame))


def site_of_exception(error: BaseException) -> Site | None:
    return user_site(places_of_exception(error))


def chain(places: Iterable[StackFrame]) -> Chain:
    """The user's innermost frames, then the first and the last library function below them."""
    inner, user = _split(places)
    called = _library_calls(inner)
    if len(called) > _LIBRARY_FRAMES_SHOWN:
        called = [called[0], called[-1]]
    own = [Frame(site(path, line), name, True) for path, line, name in user[:_USER_FRAMES_SHOWN]]
    below = [Frame(Site(name_in_library(path), line), name, False) for path, line, name in called]
    return (*reversed(own), *below)


def chain_key(frame: FrameType | None) -> list[int]:
    """Equal for stacks with the same chain, while their code lives. Quick enough for each call."""
    key: list[int] = []
    wanted = _USER_FRAMES_SHOWN
    while frame is not None and wanted:
        code = frame.f_code
        owner = owner_of(code.co_filename)
        if owner is _USER:
            wanted -= 1
        elif owner is _HARNESS and wanted < _USER_FRAMES_SHOWN:
            break
        key += (id(code), frame.f_lasti)
        frame = frame.f_back
    return key


def _place(frame: FrameType, line: int) -> StackFrame:
    return StackFrame(frame.f_code.co_filename, line, frame.f_code.co_qualname)


def _split(places: Iterable[StackFrame]) -> tuple[list[StackFrame], list[StackFrame]]:
    """The frames inside the user's innermost one, and the user's own as far as the harness."""
    inner: list[StackFrame] = []
    own: list[StackFrame] = []
    for place in places:
        owner = owner_of(place.path)
        if place.path == _FORK_POINT or (own and owner is Owner.HARNESS):
            break
        if owner is Owner.USER:
            own.append(place)
        elif not own:
            inner.append(place)
    return inner, own


def _library_calls(inner: list[StackFrame]) -> list[StackFrame]:
    """Outermost first, without decorators and private helpers if there is anything else."""
    calls = [
        place
        for place in reversed(inner)
        if owner_of(place.path) in (Owner.LIBRARY, Owner.TORCH)
        and not place.path.endswith(_OPERATION_FILES)
    ]
    named = [place for place in calls if not _is_wrapper(place.function)]
    public = [place for place in named if not _is_private(place.function)]
    return public or named


def _is_wrapper(function: str) -> bool:
    name = function.rpartition(".")[2]
    return "<" in function or any(word in name for word in _WRAPPER_WORDS)


def _is_private(function: str) -> bool:
    name = function.rpartition(".")[2]
    return name.startswith("_") and not name.endswith("__")
