"""The error kinds themselves, and the library's light import."""

import copy
import dataclasses
import pickle
import shutil
import subprocess
import sys

import pytest
import torch.distributed as dist
from hypothesis import given, settings
from hypothesis import strategies as st

import disttest
from disttest import errors
from disttest.errors import DistributedError
from tests.support.runs import PATIENCE, ROOT, user_environment

TEXT = st.text()
NUMBER = st.integers(-3, 2**70)
SHAPE = st.lists(st.integers(0, 99), max_size=4)
SECONDS = st.integers(0, 10**6) | st.floats(0, 1e6)

# name: (constructor, fields, what the message also says)
KINDS = {
    "BackendNotInitialized": (None, {}, "init_process_group"),
    "InvalidArgument": ("invalid_argument", {"arg": TEXT, "reason": TEXT, "expected": TEXT}, ""),
    "CommunicationError": ("communication_error", {"operation": TEXT, "cause": TEXT}, "network"),
    "BackendError": ("backend_error", {"backend": TEXT, "message": TEXT}, "configured"),
    "RankOutOfBounds": (None, {"rank": NUMBER, "world_size": NUMBER}, "valid"),
    "FeatureNotAvailable": (
        "feature_not_available",
        {"feature": TEXT, "required_features": TEXT},
        "this build",
    ),
    "ProcessGroupNotFound": (
        "process_group_not_found",
        {"group_id": TEXT, "available_groups": st.lists(TEXT, max_size=3)},
        "",
    ),
    "TensorShapeMismatch": (
        "tensor_shape_mismatch",
        {"expected": SHAPE, "actual": SHAPE},
        "same shape",
    ),
    "OperationTimeout": (
        "operation_timeout",
        {"operation": TEXT, "timeout_secs": SECONDS},
        "dead process",
    ),
    "ProcessFailure": (
        "process_failure",
        {"rank": NUMBER, "operation": TEXT, "cause": TEXT},
        "fault tolerance",
    ),
    "MemoryAllocationFailed": (
        "memory_allocation_failed",
        {"requested_bytes": NUMBER, "context": TEXT},
        "memory may be",
    ),
    "SerializationError": ("serialization_error", {"message": TEXT}, ""),
    "IoError": ("io_error", {"message": TEXT}, ""),
    "InternalError": ("internal_error", {"message": TEXT}, ""),
    "ConfigurationError": ("configuration_error", {"message": TEXT}, "review"),
    "CheckpointError": ("checkpoint_error", {"operation": TEXT, "cause": TEXT}, "disk space"),
}
RETRYABLE = {
    "CommunicationError",
    "BackendError",
    "OperationTimeout",
    "ProcessFailure",
    "IoError",
    "CheckpointError",
}
every_kind = pytest.mark.parametrize("name", KINDS)
seeded = settings(max_examples=25, derandomize=True, database=None, deadline=None)


def unknown(name):
    fields = KINDS[name][1]
    return getattr(errors, name)(*["text" if field == "message" else None for field in fields])


def test_there_are_sixteen_kinds():
    assert set(errors.__all__) == {*KINDS, "DistributedError"}
    assert len(KINDS) == 16
    assert all(issubclass(getattr(errors, name), DistributedError) for name in KINDS)
    assert issubclass(DistributedError, RuntimeError)


@every_kind
@seeded
@given(data=st.data())
def test_constructor_fields_and_message(name, data):
    constructor, strategies, advice = KINDS[name]
    fields = data.draw(st.fixed_dictionaries(strategies))
    make = getattr(DistributedError, constructor) if constructor else getattr(errors, name)
    error = make(*[fields[field] for field in strategies])
    assert type(error) is getattr(errors, name)
    assert dataclasses.asdict(error) == fields
    assert str(error).startswith(f"{name}: ")
    assert advice in str(error)
    for value in fields.values():
        assert all(str(part) in str(error) for part in (value if type(value) is list else [value]))


@every_kind
@seeded
@given(data=st.data())
def test_round_trips_keep_everything(name, data):
    strategies = {f: s if f == "message" else s | st.none() for f, s in KINDS[name][1].items()}
    error = getattr(errors, name)(**data.draw(st.fixed_dictionaries(strategies)))
    error.add_note("a note")
    for twin in (
        pickle.loads(pickle.dumps(error)),
        copy.deepcopy(error),
        DistributedError.from_exception(error.to_torch()),
        DistributedError.from_exception(pickle.loads(pickle.dumps(error.to_torch()))),
    ):
        assert (type(twin), vars(twin), str(twin)) == (type(error), vars(error), str(error))


@every_kind
def test_retryability_and_unknown_fields(name):
    assert unknown(name).is_retryable() is (name in RETRYABLE)
    assert "None" not in str(unknown(name))


def test_each_kind_has_suggestions_of_its_own():
    suggestions = [tuple(unknown(name).recovery_suggestions()) for name in KINDS]
    assert len(set(suggestions)) == len(KINDS)
    assert min(map(len, suggestions)) >= 3


def test_match_by_position_and_by_keyword():
    def describe(error):
        match error:
            case errors.RankOutOfBounds(rank, world_size=4):
                return rank
            case errors.IoError(message):
                return message
        return None

    assert describe(errors.RankOutOfBounds(7, 4)) == 7
    assert describe(errors.RankOutOfBounds(7, 5)) is None
    assert describe(errors.IoError("full")) == "full"
    assert describe(errors.InternalError("full")) is None


def test_not_implemented_is_no_kind_of_its_own():
    error = DistributedError.not_implemented("ring attention")
    assert (type(error), error.feature) == (errors.FeatureNotAvailable, "ring attention")
    assert "not implemented" in error.required_features


def test_the_valid_range_of_ranks():
    assert "0 to 3" in str(errors.RankOutOfBounds(4, 4))
    assert "no rank is valid" in str(errors.RankOutOfBounds(0, 0))


@pytest.mark.parametrize(
    ("name", "torch_class"),
    [
        ("BackendError", dist.DistBackendError),
        ("CommunicationError", dist.DistNetworkError),
        ("IoError", dist.DistError),
    ],
)
def test_to_torch(name, torch_class):
    error = unknown(name)
    converted = error.to_torch()
    assert (type(converted), str(converted), converted.__cause__) == (
        torch_class,
        str(error),
        error,
    )


def test_from_exception_leaves_a_kind_as_it_is():
    error = unknown("IoError")
    assert DistributedError.from_exception(error) is error
    with pytest.raises(TypeError, match="exc must be an exception"):
        DistributedError.from_exception("timed out")


class OutOfMemoryError(Exception):
    """Named like torch's."""


class Unprintable(RuntimeError):
    def __str__(self):
        raise ValueError


@pytest.mark.parametrize(
    "exc",
    [
        AssertionError("expected 'Default process group has not been initialized'"),
        AssertionError("Connection reset by peer"),
        ValueError("Rank 7 is out of range"),
        KeyError("Timed out waiting 1000ms"),
        OutOfMemoryError("of coffee"),
        Unprintable(),
    ],
    ids=lambda exc: type(exc).__name__,
)
def test_a_programs_own_exception_is_no_kind_of_torchs(exc):
    with pytest.raises(type(exc)) as raised:
        raise exc
    error = DistributedError.from_exception(raised.value)
    assert (type(error), error.__cause__) == (errors.InternalError, exc)


def python(code, **options):
    return subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, timeout=PATIENCE, **options
    )


def test_errors_and_decorators_load_no_package():
    done = python(
        "import sys, disttest, disttest.errors\n"
        "disttest.errors.DistributedError.from_exception(OSError('x')).recovery_suggestions()\n"
        "f = disttest.parameterize('a', [1])(lambda a: None)\n"
        "disttest.rerun_if_retryable()(disttest.rerun_if_address_is_in_use()(f))()\n"
        "disttest.skip_if_not_enough_gpus(1)(f)\n"
        "print(sys.modules.keys() & {'torch', 'pytest', 'numpy', 'absl'})",
        env=user_environment(),
    )
    assert done.stdout.strip() == "set()", done.stderr


def test_without_the_testing_part_the_error_names_the_target(tmp_path):
    ignore = shutil.ignore_patterns("_testing", "__pycache__")
    shutil.copytree(ROOT / "disttest", tmp_path / "disttest", ignore=ignore)
    done = subprocess.run(
        # With no site, an installed disttest cannot supply the missing part.
        [sys.executable, "-S", "-c", "from disttest import parameterize, TestCase"],
        env=user_environment(PYTHONPATH=tmp_path),
        cwd=tmp_path,
        capture_output=True,
        text=True,
        timeout=PATIENCE,
    )
    assert "disttest.TestCase is not part of //disttest" in done.stderr
    assert "//disttest:testing" in done.stderr


def test_every_public_name_loads():
    assert all(getattr(disttest, name) for name in disttest.__all__)
    assert set(disttest.__all__) <= set(dir(disttest))
    assert not hasattr(disttest, "parametrize")
