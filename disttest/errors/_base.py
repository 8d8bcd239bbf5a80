"""The base of the error kinds: their constructors and conversions."""

from __future__ import annotations

import copy
from collections.abc import Iterable
from typing import Any, ClassVar

# The kinds derive from this module's class, so they are looked up only when they are needed.
import disttest.errors as errors

_ORIGINAL_ATTRIBUTE = "_disttest_error"


def _restore(kind: type[DistributedError], args: tuple[object, ...]) -> DistributedError:
    return kind.__new__(kind, *args)


class DistributedError(RuntimeError):
    """A failure of distributed code. Each subclass is one kind; a field is None if unknown."""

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
        from disttest.errors._classify import classify

        if not isinstance(exc, BaseException):
            raise TypeError(f"exc must be an exception, not {exc!r}")
        if isinstance(exc, DistributedError):
            return exc
        original: DistributedError | None = vars(exc).get(_ORIGINAL_ATTRIBUTE)
        error = classify(exc, dead_rank) if original is None else copy.copy(original)
        error.__cause__ = exc
        return error

    def to_torch(self) -> RuntimeError:
        """The nearest torch.distributed exception, with this message. This imports torch."""
        import torch.distributed as dist

        torch_class: type[RuntimeError] = dist.DistError
        if isinstance(self, errors.BackendError):
            torch_class = dist.DistBackendError
        elif isinstance(self, errors.CommunicationError):
            torch_class = dist.DistNetworkError
        converted = torch_class(str(self))
        setattr(converted, _ORIGINAL_ATTRIBUTE, self)
        converted.__cause__ = self
        return converted

    @classmethod
    def invalid_argument(
        cls, arg: str | None, reason: str | None, expected: str | None
    ) -> errors.InvalidArgument:
        return errors.InvalidArgument(arg, reason, expected)

    @classmethod
    def communication_error(
        cls, operation: str | None, cause: str | None
    ) -> errors.CommunicationError:
        return errors.CommunicationError(operation, cause)

    @classmethod
    def backend_error(cls, backend: str | None, message: str) -> errors.BackendError:
        return errors.BackendError(backend, message)

    @classmethod
    def feature_not_available(
        cls, feature: str | None, required_features: str | None
    ) -> errors.FeatureNotAvailable:
        return errors.FeatureNotAvailable(feature, required_features)

    @classmethod
    def not_implemented(cls, feature: str) -> errors.FeatureNotAvailable:
        return errors.FeatureNotAvailable(feature, "code that is not implemented yet")

    @classmethod
    def process_group_not_found(
        cls, group_id: str | None, available_groups: Iterable[str] | None
    ) -> errors.ProcessGroupNotFound:
        groups = None if available_groups is None else list(available_groups)
        return errors.ProcessGroupNotFound(group_id, groups)

    @classmethod
    def tensor_shape_mismatch(
        cls, expected: Iterable[int] | None, actual: Iterable[int] | None
    ) -> errors.TensorShapeMismatch:
        return errors.TensorShapeMismatch(
            None if expected is None else list(expected), None if actual is None else list(actual)
        )

    @classmethod
    def operation_timeout(
        cls, operation: str | None, timeout_secs: float | None
    ) -> errors.OperationTimeout:
        return errors.OperationTimeout(operation, timeout_secs)

    @classmethod
    def process_failure(
        cls, rank: int | None, operation: str | None, cause: str | None
    ) -> errors.ProcessFailure:
        return errors.ProcessFailure(rank, operation, cause)

    @classmethod
    def memory_allocation_failed(
        cls, requested_bytes: int | None, context: str | None
    ) -> errors.MemoryAllocationFailed:
        return errors.MemoryAllocationFailed(requested_bytes, context)

    @classmethod
    def serialization_error(cls, message: str) -> errors.SerializationError:
        return errors.SerializationError(message)

    @classmethod
    def io_error(cls, message: str) -> errors.IoError:
        return errors.IoError(message)

    @classmethod
    def internal_error(cls, message: str) -> errors.InternalError:
        return errors.InternalError(message)

    @classmethod
    def configuration_error(cls, message: str) -> errors.ConfigurationError:
        return errors.ConfigurationError(message)

    @classmethod
    def checkpoint_error(cls, operation: str | None, cause: str | None) -> errors.CheckpointError:
        return errors.CheckpointError(operation, cause)
