"""Typed errors for distributed PyTorch code. Importing them loads neither torch nor pytest."""

from disttest.errors._classify import classify as _classify
from disttest.errors._kinds import (
    BackendError,
    BackendNotInitialized,
    CheckpointError,
    CommunicationError,
    ConfigurationError,
    DistributedError,
    FeatureNotAvailable,
    InternalError,
    InvalidArgument,
    IoError,
    MemoryAllocationFailed,
    OperationTimeout,
    ProcessFailure,
    ProcessGroupNotFound,
    RankOutOfBounds,
    SerializationError,
    TensorShapeMismatch,
)
from disttest.errors._warning import CollectiveWarning as CollectiveWarning

__all__ = [
    "BackendError",
    "BackendNotInitialized",
    "CheckpointError",
    "CommunicationError",
    "ConfigurationError",
    "DistributedError",
    "FeatureNotAvailable",
    "InternalError",
    "InvalidArgument",
    "IoError",
    "MemoryAllocationFailed",
    "OperationTimeout",
    "ProcessFailure",
    "ProcessGroupNotFound",
    "RankOutOfBounds",
    "SerializationError",
    "TensorShapeMismatch",
]

DistributedError._classify = _classify

# Tracebacks and pickles then carry the public name.
for _name in (*__all__, "CollectiveWarning"):
    globals()[_name].__module__ = __name__
