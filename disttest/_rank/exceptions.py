"""Tells where an exception came from, and which typed kind it is."""

from __future__ import annotations

import dis
import os
import pickle
import re

import torch.distributed as dist

from disttest import _observer, errors
from disttest._platform import frames
from disttest._platform.ownership import Owner, owner_of
from disttest._protocol.events import Origin
from disttest._torch import source_files

_LOST_PEER = re.compile(
    "Connection (closed|reset) by peer|Broken pipe|Socket (closed|unexpectedly closed)"
    "|remote process exited|ncclRemoteError|Failed to recv, got 0 bytes"
    "|reached monitoredBarrier, but received errors"
)
_GLOO_SOURCE = re.compile(r"\[[^\]\s]*gloo/[^\]\s]+:\d+\]")
_OBSERVER_FOLDER = os.path.dirname(_observer.__file__)  # Its subfolders make no calls.
_RAISE = dis.opmap["RAISE_VARARGS"]


def is_communication(path: str) -> bool:
    """Whether C++ that is called from that file may be talking to other ranks."""
    is_torchs = source_files.is_distributed(path) or source_files.may_wait_natively(path)
    return is_torchs or os.path.dirname(path) == _OBSERVER_FOLDER


def origin_of(error: BaseException, depth: int = 0) -> Origin:
    """Words alone do not make a lost peer: a user's own error may speak of a broken pipe."""
    if isinstance(error, BaseExceptionGroup):  # Of several fixtures' teardown.
        origins = (origin_of(each, depth + 1) for each in error.exceptions)
        return min(origins, key=lambda each: each.value)
    speaks_of_loss = isinstance(error, RuntimeError) and bool(_LOST_PEER.search(text_of(error)))
    if _came_from_backend(error):
        return Origin.LOST_PEER if speaks_of_loss else Origin.BACKEND
    # A framework may raise an error of its own in place of the backend's.
    wrapped = error.__cause__ or (error.__context__ if speaks_of_loss else None)
    is_lost = (
        wrapped is not None and depth < 8 and origin_of(wrapped, depth + 1) is Origin.LOST_PEER
    )
    return Origin.LOST_PEER if is_lost else Origin.OWN


def typed(error: BaseException) -> errors.DistributedError | None:
    """None for an error that is best shown as it is, or that the controller could not unpickle."""
    kind = errors.DistributedError.from_exception(error)
    if kind is not error:
        owners = [owner_of(place.path) for place in frames.places_of_exception(error)]
        is_users = owners[:1] != [Owner.TORCH] and _was_raised_by_python(error)
        if isinstance(kind, errors.InternalError) or (is_users and isinstance(error, RuntimeError)):
            return None
        if isinstance(error, OSError) and Owner.TORCH not in owners:
            return None
    if not type(kind).__module__.startswith(errors.__name__):
        return None
    try:
        pickle.dumps(kind)
    except Exception:
        return None
    return kind


def text_of(error: BaseException) -> str:
    try:
        return str(error)
    except Exception:
        return "<unprintable>"


def _came_from_backend(error: BaseException) -> bool:
    if not (places := frames.places_of_exception(error)):
        return False
    path = places[0].path
    if source_files.is_distributed(path) or os.path.dirname(path) == _OBSERVER_FOLDER:
        return True
    if _was_raised_by_python(error):
        return False
    # Elsewhere C++ raises for many reasons: `backward`, say, also on a bug in the model.
    text = text_of(error)
    is_lost_in_torch = source_files.may_wait_natively(path) and bool(_LOST_PEER.search(text))
    return isinstance(error, dist.DistError) or bool(_GLOO_SOURCE.search(text)) or is_lost_in_torch


def _was_raised_by_python(error: BaseException) -> bool:
    """By a `raise` statement, rather than in a call of native code."""
    if (step := error.__traceback__) is None:
        return True
    while step.tb_next is not None:
        step = step.tb_next
    return step.tb_frame.f_code.co_code[step.tb_lasti] == _RAISE
