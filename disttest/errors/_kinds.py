"""DistributedError and its sixteen kinds. Exceptions compare by identity, hence eq=False."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, ClassVar

_ORIGINAL_ATTRIBUTE = "_disttest_error"


def _restore(kind: type[DistributedError], args: tuple[object, ...]) -> DistributedError:
    return kind.__new__(kind, *args)


class DistributedError(RuntimeError):
    """A failure of distributed code. Each subclass is one kind; a field is None if unknown."""

    _classify: ClassVar[Callable[[BaseException, int | None], DistributedError]]
    """Set by the package, since the classifier is built on the kinds."""
    _retryable: ClassVar[bool] = False
    _suggestions: ClassVar[tuple[str, ...]] = (
        "Review the distributed configuration against the torch.distributed documentation",
        "Turn on debug logging: TORCH_DISTRIBUTED_DEBUG=DETAIL and TORCH_CPP_LOG_LEVEL=INFO",
        "Try a fallback, such as the gloo backend or fewer ranks",
    )

    def __post_init__(self) -> None:
        self.args = (f"{type(self).__name__}: {self._describe()}",)

    def _describe(self) -> str:
        raise NotImplementedError

    def __reduce__(self) -> tuple[Any, ...]:
        # The default calls the class with its args, which hold the message and not the fields.
        return _restore, (type(self), self.args), self.__dict__

    def is_retryable(self) -> bool:
        """Whether the same call may succeed if it is made again."""
        return self._retryable

    def recovery_suggestions(self) -> list[str]:
        """What to try, the most promising first."""
        return list(self._suggestions)

    @classmethod
    def from_exception(
        cls, exc: BaseException, *, dead_rank: int | None = None
    ) -> DistributedError:
        """The kind that describes what torch raised, with `exc` as its cause.

        What is not recognised gives an InternalError, and a DistributedError is returned as it is.
        A lost connection names no rank: pass `dead_rank`, if known, to get a ProcessFailure.
        """
        if not isinstance(exc, BaseException):
            raise TypeError(f"exc must be an exception, not {exc!r}")
        if isinstance(exc, DistributedError):
            return exc
        original: DistributedError | None = vars(exc).get(_ORIGINAL_ATTRIBUTE)
        error = cls._classify(exc, dead_rank) if original is None else copy.copy(original)
        error.__cause__ = exc
        return error

    def to_torch(self) -> RuntimeError:
        """The nearest torch.distributed exception, with this message. This imports torch."""
        import torch.distributed as dist

        torch_class: type[RuntimeError] = dist.DistError
        if isinstance(self, BackendError):
            torch_class = dist.DistBackendError
        elif isinstance(self, CommunicationError):
            torch_class = dist.DistNetworkError
        converted = torch_class(str(self))
        setattr(converted, _ORIGINAL_ATTRIBUTE, self)
        converted.__cause__ = self
        return converted

    @classmethod
    def invalid_argument(
        cls, arg: str | None, reason: str | None, expected: str | None
    ) -> InvalidArgument:
        return InvalidArgument(arg, reason, expected)

    @classmethod
    def communication_error(cls, operation: str | None, cause: str | None) -> CommunicationError:
        return CommunicationError(operation, cause)

    @classmethod
    def backend_error(cls, backend: str | None, message: str) -> BackendError:
        return BackendError(backend, message)

    @classmethod
    def feature_not_available(
        cls, feature: str | None, required_features: str | None
    ) -> FeatureNotAvailable:
        return FeatureNotAvailable(feature, required_features)

    @classmethod
    def not_implemented(cls, feature: str) -> FeatureNotAvailable:
        return FeatureNotAvailable(feature, "code that is not implemented yet")

    @classmethod
    def process_group_not_found(
        cls, group_id: str | None, available_groups: Iterable[str] | None
    ) -> ProcessGroupNotFound:
        groups = None if available_groups is None else list(available_groups)
        return ProcessGroupNotFound(group_id, groups)

    @classmethod
    def tensor_shape_mismatch(
        cls, expected: Iterable[int] | None, actual: Iterable[int] | None
    ) -> TensorShapeMismatch:
        return TensorShapeMismatch(
            None if expected is None else list(expected), None if actual is None else list(actual)
        )

    @classmethod
    def operation_timeout(
        cls, operation: str | None, timeout_secs: float | None
    ) -> OperationTimeout:
        return OperationTimeout(operation, timeout_secs)

    @classmethod
    def process_failure(
        cls, rank: int | None, operation: str | None, cause: str | None
    ) -> ProcessFailure:
        return ProcessFailure(rank, operation, cause)

    @classmethod
    def memory_allocation_failed(
        cls, requested_bytes: int | None, context: str | None
    ) -> MemoryAllocationFailed:
        return MemoryAllocationFailed(requested_bytes, context)

    @classmethod
    def serialization_error(cls, message: str) -> SerializationError:
        return SerializationError(message)

    @classmethod
    def io_error(cls, message: str) -> IoError:
        return IoError(message)

    @classmethod
    def internal_error(cls, message: str) -> InternalError:
        return InternalError(message)

    @classmethod
    def configuration_error(cls, message: str) -> ConfigurationError:
        return ConfigurationError(message)

    @classmethod
    def checkpoint_error(cls, operation: str | None, cause: str | None) -> CheckpointError:
        return CheckpointError(operation, cause)


def _known(value: object, otherwise: str = "unknown") -> str:
    return otherwise if value is None else str(value)


def _operation(name: str | None) -> str:
    return _known(name, "an operation")


@dataclass(eq=False)
class BackendNotInitialized(DistributedError):
    """A call needed the default process group, and there is none."""

    _suggestions = (
        "Initialize the group with torch.distributed.init_process_group before any other call",
        "Use the same backend, world size and init method on all ranks",
        "Check that destroy_process_group has not been called already",
    )

    def _describe(self) -> str:
        return "the default process group is not initialized; call init_process_group first"


@dataclass(eq=False)
class InvalidArgument(DistributedError):
    """An argument that the call cannot take."""

    arg: str | None
    reason: str | None
    expected: str | None

    _suggestions = (
        "Check the argument against the call's documentation: src and dst are global ranks",
        "Give a tensor list one tensor of the same dtype for each member of the group",
        "Turn on debug logging with TORCH_DISTRIBUTED_DEBUG=DETAIL to see what each rank passes",
    )

    def _describe(self) -> str:
        return (
            f"invalid argument {_known(self.arg, '(name unknown)')}: "
            f"{_known(self.reason, 'reason unknown')}; "
            f"expected {_known(self.expected, 'another value')}"
        )


@dataclass(eq=False)
class CommunicationError(DistributedError):
    """A connection to a peer or to the store failed."""

    operation: str | None
    cause: str | None

    _retryable = True
    _suggestions = (
        "Check the ranks' network connectivity, and GLOO_SOCKET_IFNAME or NCCL_SOCKET_IFNAME",
        "Check that all peers still respond: the first rank to fail holds the real cause",
        "Retry on a new process group; one that has failed stays unusable",
        "Check the firewall, and that no other process holds MASTER_PORT",
    )

    def _describe(self) -> str:
        return (
            f"communication failed in {_operation(self.operation)}: {_known(self.cause)} "
            "(likely causes: a network fault, a dead process, a backend fault)"
        )


@dataclass(eq=False)
class BackendError(DistributedError):
    """The communication library itself reported a fault."""

    backend: str | None
    message: str

    _retryable = True
    _suggestions = (
        "Turn on the backend's debug logging, such as NCCL_DEBUG=INFO",
        "Review the configuration: each NCCL rank needs its own GPU, set by torch.cuda.set_device",
        "Try gloo as a fallback, to tell a fault of the backend from one of the program",
    )

    def _describe(self) -> str:
        return (
            f"backend {_known(self.backend)} failed: {self.message} "
            "(check that the backend is available and properly configured)"
        )


@dataclass(eq=False)
class RankOutOfBounds(DistributedError):
    """A rank that the world does not have."""

    rank: int | None
    world_size: int | None

    _suggestions = (
        "Derive ranks from torch.distributed.get_world_size(), not from constants",
        "Review the configuration: RANK must be below WORLD_SIZE in every process",
        "If a test needs more ranks, say so with min_world_size",
    )

    def _describe(self) -> str:
        if self.world_size is None:
            valid = "valid ranks are 0 to world_size - 1"
        elif self.world_size > 0:
            valid = f"valid ranks are 0 to {self.world_size - 1}"
        else:
            valid = "no rank is valid"
        return (
            f"rank {_known(self.rank)} is out of bounds for world size "
            f"{_known(self.world_size)}; {valid}"
        )


@dataclass(eq=False)
class FeatureNotAvailable(DistributedError):
    """A feature that this build of torch, or this device, lacks."""

    feature: str | None
    required_features: str | None

    _suggestions = (
        "Install or rebuild torch with the feature enabled",
        "Install the system dependencies that it needs, such as a GPU driver or MPI",
        "Use another backend or operation",
    )

    def _describe(self) -> str:
        return (
            f"{_known(self.feature, 'a feature')} is not available in this build; "
            f"it requires {_known(self.required_features, 'something unknown')}"
        )


@dataclass(eq=False)
class ProcessGroupNotFound(DistributedError):
    """A group that was destroyed, or that this rank is no member of."""

    group_id: str | None
    available_groups: list[str] | None

    _suggestions = (
        "Check that the group has not been destroyed; destroying the default one destroys them all",
        "Call new_group on every rank, in the same order, and use the result on its members only",
        "Turn on debug logging with TORCH_CPP_LOG_LEVEL=INFO to see groups come and go",
    )

    def _describe(self) -> str:
        groups = self.available_groups
        available = "unknown" if groups is None else ", ".join(groups) or "none"
        return (
            f"process group {_known(self.group_id, '(id unknown)')} was not found; "
            f"available groups: {available}"
        )


@dataclass(eq=False)
class TensorShapeMismatch(DistributedError):
    """A difference between tensors that must have one shape."""

    expected: list[int] | None
    actual: list[int] | None

    _suggestions = (
        "Use the same tensor shape on all ranks; pad data that is uneven",
        "Check the data preprocessing (a short last batch) and the model on each rank",
        "Create tensors in the same way on every rank",
    )

    def _describe(self) -> str:
        return (
            f"expected shape {_known(self.expected)}, got {_known(self.actual)}; "
            "collectives need the same shape on all ranks"
        )


@dataclass(eq=False)
class OperationTimeout(DistributedError):
    """A wait ran past its limit."""

    operation: str | None
    timeout_secs: float | None

    _retryable = True
    _suggestions = (
        "Increase the timeout, if a rank is only slow",
        "Look for a dead rank or a network fault",
        "Make sure that all ranks take part in the same collectives, in the same order",
        "Try asynchronous calls (async_op=True, isend, irecv) where ranks wait for each other",
    )

    def _describe(self) -> str:
        limit = "an unknown time" if self.timeout_secs is None else f"{self.timeout_secs} s"
        return (
            f"{_operation(self.operation)} timed out after {limit} "
            "(likely causes: a network fault, a dead process, a rank that never made the call)"
        )


@dataclass(eq=False)
class ProcessFailure(DistributedError):
    """A rank's process died or failed."""

    rank: int | None
    operation: str | None
    cause: str | None

    _retryable = True
    _suggestions = (
        "Turn on fault tolerance (torchrun --max-restarts), if ranks may be lost",
        "Check the process's health and resources: SIGKILL often means that memory ran out",
        "Use elastic training (torchrun --nnodes=MIN:MAX) to go on without the lost rank",
        "Save checkpoints, and restart from the last one",
    )

    def _describe(self) -> str:
        return (
            f"rank {_known(self.rank)} failed in {_operation(self.operation)}: "
            f"{_known(self.cause)} (surviving the loss of a rank takes fault tolerance)"
        )


@dataclass(eq=False)
class MemoryAllocationFailed(DistributedError):
    """A lack of host or device memory."""

    requested_bytes: int | None
    context: str | None

    _suggestions = (
        "Reduce the batch size or the model",
        "Offload parameters or optimizer state to the CPU",
        "Compress gradients, for example with DDP's fp16_compress_hook",
        "Check the free memory: all ranks on a host draw on it",
    )

    def _describe(self) -> str:
        return (
            f"could not allocate {_known(self.requested_bytes, 'an unknown number of')} bytes "
            f"({_known(self.context, 'context unknown')}); memory may be insufficient"
        )


@dataclass(eq=False)
class _MessageOnly(DistributedError):
    """The base of the kinds that have no field but a message."""

    message: str

    def _describe(self) -> str:
        return self.message


class SerializationError(_MessageOnly):
    """An object could not be turned into bytes, or back."""

    _suggestions = (
        "Send plain data or tensors: locks, open files and generators cannot be pickled",
        "Define functions and classes at the top level of a module, and use no lambda",
        "Try pickle.dumps on the object's parts to find the one at fault",
    )


class IoError(_MessageOnly):
    """A file or another resource of the operating system failed."""

    _retryable = True
    _suggestions = (
        "Check the path and its permissions; under Bazel a file must be listed in `data`",
        "If one rank writes what another reads, put a barrier between the two",
        "Check the free disk space and the limit on open files",
    )


class InternalError(_MessageOnly):
    """A failure of no other kind."""


class ConfigurationError(_MessageOnly):
    """The settings of a process group are wrong or incomplete."""

    _suggestions = (
        "Review the configuration: env:// needs RANK, WORLD_SIZE, MASTER_ADDR and MASTER_PORT",
        "Check the backend's name, and register a custom backend before the group is made",
        "Call init_process_group once; a test that makes its own group needs init=False",
    )

    def _describe(self) -> str:
        return f"{self.message} (review the distributed configuration)"


@dataclass(eq=False)
class CheckpointError(DistributedError):
    """A failure to save or load a checkpoint."""

    operation: str | None
    cause: str | None

    _retryable = True
    _suggestions = (
        "Check that every rank uses the same folder, and that it holds a .metadata file",
        "Call save and load on all ranks, with state dicts that have the same keys",
        "Try an earlier checkpoint as a fallback, in case this one was cut short",
    )

    def _describe(self) -> str:
        return (
            f"checkpoint {_known(self.operation, 'operation')} failed: {_known(self.cause)} "
            "(check permissions and disk space)"
        )
