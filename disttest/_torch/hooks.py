"""The table of all hooks into torch: each patch, each kernel and each private name.

A rank tries the rows when it starts. One that fails, then or later, makes the checks that need it
answer NotChecked.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from disttest._protocol.events import BlindSpot, Observation
from disttest._torch import hook
from disttest._torch.hook import Feature, Hook

TABLE = [hook.FRAME_ACTION, hook.FRAME_STRATEGY, hook.SET_STRATEGY]


def _row(target: str, needed_for: Observation | Feature, **options: Any) -> Hook:
    TABLE.append(Hook(target, needed_for, **options))
    return TABLE[-1]


def _late(target: str, needed_for: Observation | Feature, **options: Any) -> Hook:
    return _row(target, needed_for, is_late=True, **options)


def _rows(owner: str, names: str, needed_for: Observation | Feature) -> list[Hook]:
    return [_row(f"{owner}{name}", needed_for) for name in names.split()]


_CALLS, _WAITS, _GROUPS = Observation.CALLS, Observation.WAITS, Observation.GROUPS
_USES, _REPLICAS, _FSDP = Observation.TENSOR_USES, Observation.REPLICAS, Observation.FSDP_MODULES
_DRY, _SIM, _CASES = Feature.DRY_RUN, Feature.NCCL_SIM, Feature.TORCH_CASES
_HANGS, _COMFORT = Feature.HANG_REPORTS, Feature.COMFORT
_C, _NATIVE = "torch:_C.", "torch:_C._distributed_c10d."
_C10D = "torch.distributed.distributed_c10d:"
_DDP = "torch.nn.parallel:DistributedDataParallel."
_LOADING = "torch.utils.data.dataloader:_BaseDataLoaderIter."
_FULLY_SHARD = "torch.distributed.fsdp._fully_shard"
_HARNESS = "torch.testing._internal.common_distributed:"

# Collectives, sends and receives.
OPERATORS = [
    *_rows("torch:ops.c10d.", "allreduce_ allreduce_coalesced_ broadcast_ reduce_", _CALLS),
    *_rows("torch:ops.c10d.", "allgather_ _allgather_base_ allgather_coalesced_", _CALLS),
    *_rows("torch:ops.c10d.", "allgather_into_tensor_coalesced_ gather_ scatter_", _CALLS),
    *_rows("torch:ops.c10d.", "reduce_scatter_ _reduce_scatter_base_ alltoall_", _CALLS),
    *_rows("torch:ops.c10d.", "reduce_scatter_tensor_coalesced_ alltoall_base_", _CALLS),
    *_rows("torch:ops.c10d.", "barrier monitored_barrier_ send recv_ recv_any_source_", _CALLS),
    _row("torch:ops.c10d.gather_into_tensor_", _CALLS, since="2.14"),
]
BACKEND_METHODS = [
    *_rows(f"{_NATIVE}Backend.", "allreduce allreduce_coalesced broadcast reduce", _CALLS),
    *_rows(f"{_NATIVE}Backend.", "allgather _allgather_base allgather_coalesced gather", _CALLS),
    *_rows(f"{_NATIVE}Backend.", "scatter reduce_scatter _reduce_scatter_base alltoall", _CALLS),
    *_rows(f"{_NATIVE}Backend.", "alltoall_base barrier send recv recv_anysource", _CALLS),
    *(
        _row(f"{_NATIVE}Backend.{name}", _CALLS, since="2.16")
        for name in (
            *("all_gather_single", "reduce_scatter_single", "all_to_all_single", "gather_single"),
            *("all_gather_single_coalesced", "reduce_scatter_single_coalesced"),
            *("gather_into_tensor", "allreduce_sparse"),
        )
    ),
]
SCHEMA = _row("torch:ops.aten.add_.Tensor._schema", _CALLS)
OPERATOR_HANDLE = _row("torch:ops.aten.add_.Tensor._handle", _CALLS)
REDISPATCH = _row(f"{_C}_DispatchOperatorHandle.redispatch_boxed", _CALLS)
KEYS_AFTER = _row(f"{_C}_dispatch_keyset_full_after", _CALLS)
OPERATOR_NAMES = _row(f"{_C}_dispatch_get_all_op_names", _CALLS)
UNBOX_GROUP = _row(f"{_NATIVE}ProcessGroup.unbox", _CALLS)
UNBOX_WORK = _row(f"{_NATIVE}Work.unbox", _CALLS)
BACKEND_CONFIG = _row(f"{_C10D}get_backend_config", _CALLS)
LIVE_GROUPS = _row(f"{_C10D}_world.pg_map", _CALLS)
DEVICE_TYPES = _row(f"{_NATIVE}ProcessGroup._device_types", _CALLS)
GET_BACKEND = _row(f"{_NATIVE}ProcessGroup._get_backend", _CALLS)
CURRENT_STREAM = _late(f"{_C}_cuda_getCurrentRawStream", _CALLS)

# Handles and futures.
WORK_WAIT = _row(f"{_NATIVE}Work.wait", _WAITS)
OTHER_WAITS = _rows(_C, "Future.wait wait", _WAITS)
STREAM_WAITS = _rows(f"{_NATIVE}Work.", "synchronize block_current_stream", _WAITS)
POLLS = [_row(f"{_NATIVE}Work.is_completed", _WAITS), _row(f"{_C}Future.done", _WAITS)]
GET_FUTURE = _row(f"{_NATIVE}Work.get_future", _WAITS)
FUTURE_VALUE = _row(f"{_C}Future.value", _WAITS)
CALLBACKS = _rows(f"{_C}Future.", "then add_done_callback", _WAITS)
COLLECT_ALL = _row(f"{_C}_collect_all", _WAITS)
SOURCE_RANK = _row(f"{_NATIVE}Work._source_rank", _WAITS)
ABORTS = _rows(_NATIVE, "ProcessGroup.abort Backend.abort", _WAITS)
NCCL_ABORT = _late(f"{_NATIVE}ProcessGroupNCCL.abort", _COMFORT)
QUEUE_CALLBACK = _row("torch.autograd:Variable._execution_engine.queue_callback", _WAITS)
GRAPH_TASK = _row(f"{_C}_current_graph_task_id", _WAITS)

# Groups and batches.
GROUP_NAMING = _row(f"{_C10D}_process_group_name", _GROUPS)
SHUTDOWN = _row(f"{_NATIVE}ProcessGroup.shutdown", _GROUPS)
SPLIT_GROUP = _row(f"{_NATIVE}ProcessGroup.split_group", _GROUPS)
SHRINK = _row(f"{_NATIVE}Backend.shrink", _GROUPS)
FINISH_SHRINKING = _row(f"{_C10D}_finalize_shrunk_group", _GROUPS)
RECONFIGURE = _row(f"{_NATIVE}ProcessGroup.reconfigure", _GROUPS, since="2.14")
RECONFIGURE_HANDLE = _row(f"{_NATIVE}ProcessGroup.get_reconfigure_handle", _GROUPS, since="2.14")
START_BATCH = _row(f"{_NATIVE}ProcessGroup._start_coalescing", Observation.BATCHES)
END_BATCH = _row(f"{_NATIVE}ProcessGroup._end_coalescing", Observation.BATCHES)

# Uses of tensors.
DISPATCH_MODE = _row("torch.utils._python_dispatch:TorchDispatchMode", _USES)
MODE_COUNT, MODE_AT = _rows(_C, "_len_torch_dispatch_stack _get_dispatch_stack_at", _USES)
PUSH_MODE, POP_MODE = _rows(_C, "_push_on_torch_dispatch_stack _pop_torch_dispatch_stack", _USES)
DIRECT_READERS = _rows("torch:Tensor.", "tolist numpy __repr__ __reduce_ex__", _USES)
RUN_BACKWARD = _row("torch.autograd.graph:_engine_run_backward", _USES)
DEVICE_WAITS = [
    _row("torch.cuda:synchronize", _USES),
    # A module may have imported the public one by name. These are only in a build for GPUs.
    _late(f"{_C}_cuda_synchronize", _COMFORT),
    _late(f"{_C}_accelerator_synchronizeDevice", _COMFORT),
]
PROFILER_IS_ON = _row(f"{_C}_autograd._profiler_enabled", _COMFORT)
SET_RECORDING = _row(f"{_C}_autograd._enable_record_function", _COMFORT)
TENSOR_KEYS = _row(f"{_C}_dispatch_keys", _COMFORT)

# Training.
DDP_INIT = _row(f"{_DDP}__init__", _REPLICAS)
DDP_HOOKS = _late(f"{_DDP}_comm_hooks", _REPLICAS)
DDP_FORWARD = _row(f"{_DDP}_pre_forward", _REPLICAS)
OPTIMIZER_INIT = _row("torch.optim:Optimizer.__init__", _REPLICAS)
CURRENT_NODE = _row(f"{_C}_current_autograd_node", _REPLICAS)
NO_MODES = _rows(_C, "_DisableTorchDispatch DisableTorchFunction", _REPLICAS)
NEXT_BATCH = _row(f"{_LOADING}__next__", Observation.DATA)
NEXT_INDEX = _row(f"{_LOADING}_next_index", Observation.DATA)
DATASET = _late(f"{_LOADING}_dataset", Observation.DATA)
WORKER_COUNT = _late(f"{_LOADING}_num_workers", Observation.DATA)
BATCH_COUNT = _late(f"{_LOADING}_num_yielded", Observation.DATA)
INDEX_SAMPLER = _late(f"{_LOADING}_index_sampler", Observation.DATA)
FSDP1_INIT = _late("torch.distributed.fsdp:FullyShardedDataParallel.__init__", Observation.DATA)
COMPOSED_MODULES = _row("torch.distributed._composable_state:_module_state_mapping", _FSDP)
FSDP_GROUP = _late(f"{_FULLY_SHARD}._fsdp_param_group:FSDPParamGroup", _FSDP)
FSDP_MODULE_NAME = _late(f"{_FULLY_SHARD}._fsdp_param_group:FSDPParamGroup._module_fqn", _FSDP)

# Files, checkpoints and budgets.
_FILES, _SAVES = Observation.FILES, Observation.CHECKPOINTS
_ARCHIVE = "torch.serialization:_open_zipfile_writer_file."
OPEN_ARCHIVE, CLOSE_ARCHIVE = _rows(_ARCHIVE, "__init__ __exit__", _FILES)
ARCHIVE_ID = _row(f"{_C}PyTorchFileWriter.serialization_id", _FILES)
PROGRAM_SAVERS = [
    _row("torch.export:save", _FILES),
    _row("torch.jit:RecursiveScriptModule.save", _FILES, until="2.16"),
    _row("torch.jit:ScriptModule.save", _FILES, until="2.16"),
]
PROGRAM_LOADERS = [_row("torch.export:load", _FILES), _row("torch.jit:load", _FILES, until="2.16")]
STORE_WRITES = [
    *_rows(f"{_NATIVE}Store.", "set multi_set append queue_push delete_key", _FILES),
    _row(f"{_NATIVE}Store.barrier", _FILES, since="2.13"),
]
_SAVER = "torch.distributed.checkpoint.state_dict_saver:"
STATE_TO_SAVE = _late(f"{_SAVER}_stateful_to_state_dict", _SAVES)
DDP_BUFFERS = _row(f"{_DDP}_assign_modules_buffers", _SAVES)
UNSAVED_BUFFERS = _late("torch.nn:Module._non_persistent_buffers_set", Feature.COMPARISONS)
RESIZE_STORAGE = _row("torch:UntypedStorage.resize_", Feature.MEASURE)
SPARSE_INDICES = _row("torch:Tensor._indices", Feature.MEASURE)
COMPILED_GRAPH = _late("torch._inductor.output_code:CompiledFxGraph.__call__", Feature.MEASURE)

# What a rank is waiting for.
STORE_WAITS = _rows(f"{_NATIVE}Store.", "get wait multi_get", _HANGS)
INNER_STORE = _row(f"{_NATIVE}PrefixStore._underlying_non_prefix_store", _HANGS)
MAKE_GROUP = _row(f"{_C10D}_new_process_group_helper", _HANGS)
GROUP_TIMEOUT = _row(f"{_NATIVE}Backend.Options._timeout", _HANGS)
RPC_IS_RUNNING = _row(f"{_C}_distributed_rpc._is_current_rpc_agent_set", _COMFORT)

# Running one test after another in a rank.
GROUP_NAMES = _row(f"{_C10D}_world.pg_names", _HANGS)
GROUP_HASHING = _row(f"{_C10D}_hash_ranks_to_str", _COMFORT)
OPEN_BATCHES = _row(f"{_C10D}_world.pg_coalesce_state", _COMFORT)
CREATE_STORE = _row("torch.distributed.rendezvous:_create_c10d_store", _COMFORT)
DEFAULT_GROUP = _row(f"{_C10D}_World.default_pg", _COMFORT)
ELASTIC_WORKERS = "torch.distributed.elastic.multiprocessing.api"
RECORD_ERRORS = _late(f"{ELASTIC_WORKERS}:record", _COMFORT)
CUDA_STARTS = [_row("torch.cuda:_lazy_init", _COMFORT), _late(f"{_C}_cuda_init", _COMFORT)]
CUDA_COUNT = _late(f"{_C}_cuda_getDeviceCount", _COMFORT)
PENDING_WORKS = _row(f"{_NATIVE}ProcessGroup._wait_for_pending_works", _COMFORT)

# nccl_sim.
GLOO_OPTIONS = _row(f"{_NATIVE}ProcessGroupGloo._Options", _SIM)
GLOO_SETTINGS = _rows(f"{_NATIVE}ProcessGroupGloo._Options.", "_devices _threads _timeout", _SIM)
SUPPORTS_BATCHES = _row(f"{_NATIVE}Backend.supports_coalescing", _SIM)
FINISHED_WORK = _row(f"{_NATIVE}_create_work_from_future", _SIM)
SUPPORTS_SHRINKING = _row(f"{_NATIVE}Backend.supports_shrinking", _COMFORT)
CHECK_COMM_HOOK = _row(f"{_DDP}_check_comm_hook", _COMFORT)

# Dry runs.
FAKE_GROUP = _row(f"{_NATIVE}FakeProcessGroup._create_internal", _DRY)
FAKE_BATCHES = _row(f"{_NATIVE}FakeProcessGroup.supports_coalescing", _DRY)
CHECK_NOT_SELF, GLOBAL_RANK = _rows(_C10D, "_check_not_self_rank get_global_rank", _DRY)
FUNCTIONAL_WAITS = [
    _row("torch:ops._c10d_functional.wait_tensor", _DRY),
    _row("torch:ops._c10d_functional.wait_tensors", _DRY, since="2.15"),
]
STORE_READS = _rows(f"{_NATIVE}Store.", "add check compare_set num_keys queue_pop queue_len", _DRY)
LIST_KEYS = _row(f"{_NATIVE}Store.list_keys", _DRY)
TCP_STORE = _row(f"{_NATIVE}TCPStore.__init__", _DRY)
CONVERSIONS = _rows("torch:Tensor.", "__bool__ __int__ __float__ __complex__ __index__ item", _DRY)
SPARSE_VALUES = _row("torch:Tensor._values", _DRY)
DDP_STATE_SENDERS = [
    _row("torch.distributed.utils:_sync_params_and_buffers", _DRY),
    _row(f"{_DDP}_distributed_broadcast_coalesced", _DRY),
]
DDP_VERIFIER = _row("torch.distributed.utils:_verify_param_shape_across_processes", _DRY)
_STAGE = "torch.distributed.pipelining:PipelineStage."
PIPELINE_VOTES = [
    _late(f"{_STAGE}_warmup_{end}", _COMFORT) for end in ("forward_vote", "backward_result")
]
_SCHEDULE = "torch.distributed.pipelining.schedules:_PipelineSchedule."
PIPELINE_START = _late(f"{_SCHEDULE}_initialize_pipeline_distributed_state", _COMFORT, since="2.15")
SHARDING_CACHE = _late("torch.distributed.tensor.debug:_clear_sharding_prop_cache", _COMFORT)
FAKE_TENSOR_STACKS = _late("torch._subclasses.fake_tensor:traceback", _COMFORT)
FSDP_CHUNK = _late(f"{_FULLY_SHARD}._fsdp_param:_chunk_with_empty", _COMFORT)
_PROPAGATOR = "torch.distributed.tensor._sharding_prop:ShardingPropagator."
INFER_SHAPES = _late(f"{_PROPAGATOR}_propagate_tensor_meta_non_cached", _COMFORT)

# torch's own test cases.
_PER_TEST, _LASTING = f"{_HARNESS}MultiProcessTestCase.", f"{_HARNESS}MultiProcContinuousTest."
START_PROCESSES = _late(f"{_PER_TEST}_start_processes", _CASES)
JOIN_PROCESSES = _late(f"{_PER_TEST}_join_processes", _CASES)
CHECK_EXIT_CODES = _late(f"{_PER_TEST}_check_return_codes", _CASES)
RUN_IN_PROCESS = _late(f"{_PER_TEST}_run", _CASES)
SPAWN_PROCESSES = _late(f"{_LASTING}_spawn_processes", _CASES)
WRAP_TEST = _late(f"{_LASTING}_worker_run_main_wait", _CASES)
WORKER_LOOP = _late(f"{_LASTING}_worker_loop", _CASES)
INIT_GROUP = _late(f"{_LASTING}_init_pg", _CASES)
RUN_BY_ID = _late(f"{_LASTING}_run_test_given_id", _CASES)
HAS_SPAWNED = _late(f"{_LASTING}_processes_spawned", _COMFORT)


def try_all() -> None:
    """Tries the rows afresh, since a conftest may have changed torch."""
    for row in TABLE:
        if not row.is_late:
            row.is_present()


def work(*purposes: Observation | Feature) -> bool:
    """Whether no row for those has failed."""
    return not any(row.problem for row in TABLE if row.needed_for in purposes)


def require(*purposes: Observation | Feature) -> None:
    """Raises NotChecked if a row for those has failed."""
    for row in TABLE:
        if row.needed_for in purposes:
            row.require()


def blind_spots() -> Iterator[BlindSpot]:
    """The first failure for each observation."""
    spots = [spot for row in TABLE if row.problem and (spot := row.blind_spot())]
    yield from {spot.observation: spot for spot in reversed(spots)}.values()
