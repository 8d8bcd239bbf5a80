"""from_exception on failures that torch really raised."""

import pickle
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.multiprocessing

from disttest import errors
from disttest.errors import DistributedError
from tests.support.runs import PATIENCE, user_environment

SCENARIO = Path(__file__).parent / "scenarios" / "torch_failures.py"

# For each kind, its failures and the fields that their text gives.
EXPECTED = {
    errors.CheckpointError: {"missing_checkpoint": {"operation": "load"}},
    errors.BackendNotInitialized: {
        "not_initialized": {},
        "used_after_destroy": {},
        "destroy_before_init": {},
    },
    errors.RankOutOfBounds: {
        "broadcast_root": {"rank": 7, "world_size": None},
        "reduce_root": {"rank": 7},
        "gather_root": {"rank": 7},
        "new_group_rank": {"rank": 7, "world_size": 3},
        "own_rank_too_high": {"rank": 5, "world_size": 2},
    },
    errors.InvalidArgument: {
        "root_not_in_group": {"arg": "rank"},
        "send_to_self": {"arg": "dst"},
        "repeated_ranks": {"arg": "ranks"},
        "all_gather_list": {"expected": "a list of 3 tensors"},
        "gather_list": {"expected": "a list of 3 tensors"},
        "scatter_list": {"expected": "a list of 3 tensors"},
        "not_a_tensor": {"arg": "tensor", "expected": "torch.Tensor"},
        "mixed_dtypes": {"arg": "tensors"},
    },
    errors.TensorShapeMismatch: {
        "list_element_shape": {"expected": [1], "actual": [2]},
        "shapes_at_detail": {"expected": [8], "actual": [4]},
        "ddp_parameter_shapes": {"expected": None, "actual": [4, 2]},
    },
    errors.OperationTimeout: {
        "monitored_barrier": {"operation": "monitored_barrier", "timeout_secs": 0.3},
        "monitored_barrier_all": {"operation": "monitored_barrier", "timeout_secs": 0.3},
        "collective_timeout": {"operation": "all_reduce", "timeout_secs": 0.3},
        "work_timeout": {"timeout_secs": None},
        "no_store_listening": {"timeout_secs": 0.3},
        "tcp_store_missing_key": {"timeout_secs": 0.3},
        "tcp_store_missing_ranks": {},
        "file_store_missing_key": {"timeout_secs": 0.3},
        "file_store_wait": {"operation": "a wait on the store"},
        "file_store_missing_ranks": {"operation": "init_process_group"},
    },
    errors.CommunicationError: {
        "monitored_barrier_bystander": {},
        "after_timeout": {"cause": "Application timeout caused pair closure"},
        "peer_died": {},
        "port_in_use": {},
        "port_in_use_without_libuv": {},
        "store_went_away": {},
    },
    errors.FeatureNotAvailable: {
        "nccl_not_built": {"feature": "NCCL"},
        "mpi_not_built": {"feature": "MPI"},
        "xccl_not_built": {"feature": "XCCL"},
        "sync_batch_norm_forward": {"required_features": "a GPU"},
        "sync_batch_norm_wrapped": {"required_features": "a GPU"},
    },
    errors.ConfigurationError: {
        "unknown_backend": {"message": "Unknown backend type bogus"},
        "unknown_device_backend": {},
        "missing_variable": {},
        "second_init": {},
        "unknown_scheme": {"message": "No rendezvous handler for bogus://"},
        "bad_interface": {},
    },
    errors.SerializationError: {
        "unpicklable_lock": {},
        "unpicklable_local": {},
        "unpicklable_lambda": {},
    },
    errors.MemoryAllocationFailed: {"cpu_allocation": {"requested_bytes": 2**60, "context": "CPU"}},
    errors.ProcessGroupNotFound: {
        "destroyed_broadcast": {},
        "destroyed_get_rank": {},
        "destroyed_get_backend": {},
        "destroyed_twice": {},
    },
    errors.IoError: {"missing_file": {}},
    errors.InternalError: {"other": {}},
}
# An older torch does not know the name.
_OF_UCC = errors.ConfigurationError if torch.__version__ < "2.14" else errors.FeatureNotAvailable
EXPECTED[_OF_UCC]["ucc_not_built"] = {}
KIND_OF = {name: kind for kind, failures in EXPECTED.items() for name in failures}


@pytest.fixture(scope="module")
def seen(tmp_path_factory):
    output = tmp_path_factory.mktemp("failures") / "seen.pickle"
    command = [sys.executable, SCENARIO, output]
    subprocess.run(command, env=user_environment(), check=True, timeout=PATIENCE)
    return pickle.loads(output.read_bytes())


def test_every_provoked_failure_is_checked(seen):
    assert seen.keys() == KIND_OF.keys()


@pytest.mark.parametrize("name", KIND_OF)
def test_kind_and_fields(seen, name):
    if name.endswith("_not_built") and getattr(dist, f"is_{name.partition('_')[0]}_available")():
        pytest.skip("this torch has the backend")
    assert seen[name], "torch raised nothing"
    error = seen[name]["error"]
    assert type(error) is KIND_OF[name], str(error)
    fields = EXPECTED[KIND_OF[name]][name]
    assert {field: getattr(error, field) for field in fields} == fields
    assert seen[name]["chained"]


def test_a_lost_peer_is_a_process_failure_once_its_death_is_known(seen):
    error = seen["peer_died"]["if_rank_1_died"]
    assert (type(error), error.rank) == (errors.ProcessFailure, 1)
    assert type(seen["port_in_use"]["if_rank_1_died"]) is errors.CommunicationError


def call_before_init(rank):
    dist.barrier()


def own_assertion(rank):
    raise AssertionError("Default process group has not been initialized")


def leave(rank):
    sys.exit(3)


@pytest.mark.parametrize(
    ("func", "kind"),
    [
        (call_before_init, errors.BackendNotInitialized),
        (own_assertion, errors.InternalError),
        (leave, errors.ProcessFailure),
    ],
)
def test_what_torchs_own_spawn_raises(func, kind):
    with pytest.raises(
        (torch.multiprocessing.ProcessRaisedException, torch.multiprocessing.ProcessExitedException)
    ) as raised:
        torch.multiprocessing.start_processes(func, start_method="fork")
    assert type(DistributedError.from_exception(raised.value)) is kind


# Provoking these takes a GPU or another torch, so the class is torch's and the text is a sample.
@pytest.mark.parametrize(
    ("exc", "kind", "fields"),
    [
        (
            dist.DistBackendError("NCCL error in: invalid usage. Duplicate GPU detected"),
            errors.BackendError,
            {"backend": "nccl"},
        ),
        (
            dist.DistBackendError(
                "Watchdog caught collective operation timeout: WorkNCCL(SeqNum=1, "
                "OpType=ALLREDUCE, Timeout(ms)=5000) ran for 5012 milliseconds before timing out."
            ),
            errors.OperationTimeout,
            {"operation": "ALLREDUCE", "timeout_secs": 5},
        ),
        (
            ValueError("ProcessGroupNCCL is only supported with GPUs, no GPUs found!"),
            errors.FeatureNotAvailable,
            {"feature": "NCCL", "required_features": "a GPU"},
        ),
        (
            ValueError("The new group's rank should be within the world_size"),  # torch 2.11
            errors.RankOutOfBounds,
            {"rank": None},
        ),
        (
            torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB."),
            errors.MemoryAllocationFailed,
            {"requested_bytes": 2**31, "context": "CUDA"},
        ),
    ],
)
def test_gpu_failures(exc, kind, fields):
    error = DistributedError.from_exception(exc)
    assert type(error) is kind
    assert {field: getattr(error, field) for field in fields} == fields
