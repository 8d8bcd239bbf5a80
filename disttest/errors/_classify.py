"""Maps what torch raises to a kind. Gloo raises plain RuntimeError, so the text must decide."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Callable

from disttest.errors import _kinds as kinds
from disttest.errors._kinds import DistributedError
from disttest.errors._symptoms import Symptoms

_Builder = Callable[[Symptoms], DistributedError]

_RUNTIME = ("RuntimeError",)
# torch raises these from Python, so one that was raised elsewhere is the program's own.
_CHECKS = ("ValueError", "TypeError", "AssertionError")
_PICKLING = ("TypeError", "AttributeError", "PicklingError")
_PEER_LOST = "Connection (closed|reset) by peer"
_BYTES_PER_UNIT = {"bytes": 1, "KiB": 2**10, "MiB": 2**20, "GiB": 2**30}


@dataclasses.dataclass(frozen=True)
class _Rule:
    """A class and a text of torch's, and the kind that they mean."""

    classes: tuple[str, ...]
    pattern: str
    build: _Builder

    def applies(self, seen: Symptoms) -> bool:
        if self.classes == _CHECKS and seen.raised_outside_torch:
            return False
        return not seen.class_names.isdisjoint(self.classes) and bool(
            re.search(self.pattern, seen.text, re.S)
        )


def _checkpoint(seen: Symptoms) -> DistributedError:
    return kinds.CheckpointError(seen.operation, seen.text.strip().rpartition("\n")[2])


def _rank_out_of_bounds(seen: Symptoms) -> DistributedError:
    return kinds.RankOutOfBounds(
        seen.number(r"root rank: (-?\d+)", r"Rank (-?\d+) is out", r"rank < size\. (-?\d+)"),
        seen.number(r"world_size=(\d+)", r"rank < size\. -?\d+ vs (\d+)"),
    )


def _invalid(arg: str, expected: str) -> _Builder:
    return lambda seen: kinds.InvalidArgument(arg, seen.summary, expected)


def _wrong_list_length(seen: Symptoms) -> DistributedError:
    length = seen.number(r"expected length (\d+)", r"list size should be (\d+)")
    expected = "one tensor for each member" if length is None else f"a list of {length} tensors"
    return kinds.InvalidArgument("tensor list", seen.summary, expected)


def _wrong_type(seen: Symptoms) -> DistributedError:
    return kinds.InvalidArgument(seen.find(r"`(\w+)`"), seen.summary, seen.find(r"of type (\S+)"))


def _shapes(expected: str | None, actual: str | None) -> _Builder:
    def shape(seen: Symptoms, pattern: str | None) -> list[int] | None:
        found = None if pattern is None else seen.find(pattern)
        return None if found is None else [int(size) for size in re.findall(r"\d+", found)]

    return lambda seen: kinds.TensorShapeMismatch(shape(seen, expected), shape(seen, actual))


def _timeout(seen: Symptoms) -> DistributedError:
    seconds: float | None = seen.number(r"after (\d+) seconds")
    if (milliseconds := seen.number(r"Timeout\(ms\)=(\d+)", r"(\d+) ?ms\b")) is not None:
        seconds = milliseconds / 1000 if milliseconds % 1000 else milliseconds // 1000
    operation = seen.operation or seen.find(r"for (\w+) operation", r"OpType=(\w+)")
    if operation is None and re.search("[Ww]ait timeout|waiting for key", seen.text):
        operation = "a wait on the store"
    return kinds.OperationTimeout(operation, seconds)


def _communication(seen: Symptoms) -> DistributedError:
    # Gloo follows the cause with advice that the suggestions repeat.
    cause = seen.summary.partition(". This is typically caused")[0]
    return kinds.CommunicationError(seen.operation, cause)


def _backend_not_built(seen: Symptoms) -> DistributedError:
    backend = seen.find(r"have (\w+) built in")
    return kinds.FeatureNotAvailable(backend, f"a build of torch with {backend}")


def _configuration(seen: Symptoms) -> DistributedError:
    return kinds.ConfigurationError(seen.summary)


def _out_of_memory(seen: Symptoms) -> DistributedError:
    requested = seen.number(r"allocate (\d+) bytes")
    if rounded := re.search(r"allocate (\d+\.\d+) (bytes|[KMG]iB)", seen.text):
        requested = round(float(rounded[1]) * _BYTES_PER_UNIT[rounded[2]])
    return kinds.MemoryAllocationFailed(requested, seen.find(r"(CPU)Allocator", r"(\w+) out of"))


def _backend_fault(seen: Symptoms) -> DistributedError:
    return kinds.BackendError("nccl" if "NCCL" in seen.text else None, seen.summary)


# One failure's text can embed another's, so the first rule that applies wins.
_RULES = (
    _Rule(("CheckpointException",), "", _checkpoint),
    _Rule(
        _CHECKS,
        "Default process group has not been initialized|Process group cannot be None",
        lambda seen: kinds.BackendNotInitialized(),
    ),
    _Rule(_RUNTIME, r"invalid root rank: |rank < size\. ", _rank_out_of_bounds),
    _Rule(_CHECKS, r"Rank -?\d+ is out of range|rank should be within", _rank_out_of_bounds),
    _Rule(_CHECKS, "is not part of group", _invalid("rank", "a member of the group")),
    _Rule(_CHECKS, "Invalid destination rank", _invalid("dst", "another rank than the sender")),
    _Rule(_CHECKS, "Invalid source rank", _invalid("src", "another rank than the receiver")),
    _Rule(_CHECKS, "must not contain duplicate entries", _invalid("ranks", "distinct ranks")),
    _Rule(_RUNTIME, r"\(expected length \d+, got|Incorrect \w+put list size", _wrong_list_length),
    _Rule(_CHECKS, "Invalid function argument", _wrong_type),
    _Rule(_CHECKS, "tensors with different dtypes", _invalid("tensors", "one dtype for all")),
    _Rule(
        _RUNTIME,
        "invalid tensor size at index",
        _shapes(r"expected \(([\d, ]*)\)", r"got \(([\d, ]*)\)"),
    ),
    _Rule(
        _RUNTIME,
        "Detected mismatch between collectives on ranks.*Tensor shapes: ",
        # The text gives this rank's shape first, then the other's.
        _shapes(r"TensorShape=\[.*TensorShape=\[([\d, ]*)\]", r"TensorShape=\[([\d, ]*)\]"),
    ),
    _Rule(
        _RUNTIME,
        "appears not to match sizes of the same param",
        _shapes(None, r"with sizes \[([\d, ]*)\]"),
    ),
    _Rule(_RUNTIME, "failed to pass monitoredBarrier", _timeout),
    _Rule(_RUNTIME, "reached monitoredBarrier, but received errors", _communication),
    _Rule(_RUNTIME, "Application timeout caused pair closure", _communication),
    _Rule(_RUNTIME, r"Timed out waiting \d+ms|Operation timed out!", _timeout),
    _Rule(_RUNTIME, _PEER_LOST, _communication),
    _Rule(_RUNTIME, "[Aa]ddress already in use|Failed to recv, got 0 bytes", _communication),
    _Rule(_RUNTIME, r"client socket has timed out|wait timeout after \d+ms", _timeout),
    _Rule(_RUNTIME, "waiting for clients|Timeout waiting for key|Wait timeout", _timeout),
    _Rule(_RUNTIME, "Watchdog caught collective operation timeout", _timeout),
    _Rule(_RUNTIME, r"doesn't have \w+ built in", _backend_not_built),
    _Rule(
        _CHECKS,
        "expected input tensor to be on GPU|only work with GPU modules",
        lambda seen: kinds.FeatureNotAvailable("SyncBatchNorm on the CPU", "a GPU"),
    ),
    _Rule(
        _CHECKS,
        "ProcessGroupNCCL is only supported with GPUs",
        lambda seen: kinds.FeatureNotAvailable("NCCL", "a GPU"),
    ),
    _Rule(_CHECKS, "Unknown (c10d )?backend type|default process group twice", _configuration),
    _Rule(_CHECKS, r"environment variable \w+ expected, but not set", _configuration),
    _Rule(_RUNTIME, "No rendezvous handler for|Unable to find address for", _configuration),
    _Rule(
        _PICKLING,
        "cannot pickle|Can't pickle|Can't get local object",
        lambda seen: kinds.SerializationError(seen.summary),
    ),
    _Rule(_RUNTIME, "can't allocate memory: you tried to allocate", _out_of_memory),
    _Rule(("OutOfMemoryError",), "", _out_of_memory),
    _Rule(
        _CHECKS,
        "Group .* is not registered|not initialized in the world group map"
        "|Invalid process group specified",
        lambda seen: kinds.ProcessGroupNotFound(seen.find(r"[Gg]roup (<[^>]*>)"), None),
    ),
    _Rule(("DistBackendError",), "", _backend_fault),
    _Rule(_RUNTIME, "^NCCL [Ee]rror", _backend_fault),
    _Rule(("DistNetworkError",), "", _communication),
    _Rule(("OSError",), "", lambda seen: kinds.IoError(seen.text)),
)


def classify(exc: BaseException, dead_rank: int | None) -> DistributedError:
    seen = Symptoms.of(exc)
    fallback = kinds.InternalError(seen.text or type(exc).__name__)
    if "ProcessExitedException" in seen.class_names:
        return kinds.ProcessFailure(getattr(exc, "error_index", None), "spawn", seen.summary)
    if "ProcessRaisedException" in seen.class_names:
        seen = Symptoms.of_traceback_text(seen.text) or seen
    error = next((rule.build(seen) for rule in _RULES if rule.applies(seen)), fallback)
    peer_lost = isinstance(error, kinds.CommunicationError) and re.search(_PEER_LOST, seen.text)
    if peer_lost and dead_rank is not None:
        return kinds.ProcessFailure(dead_rank, seen.operation, seen.summary)
    return error
