"""How the report on each file of examples/broken begins, on three ranks."""

EXPECTED = {
    "all_receive": "ranks 0-2: Deadlock",
    "buffer_in_flight": "ranks 0-2: BufferRace",
    "different_collectives": "rank 1: Deadlock",
    "different_groups": "rank 1: Deadlock",
    "lone_skip": "rank 1: PartialSkip",
    "missed_fault": "rank 1: MissedFault",
    "missing_rank": "rank 1: Deadlock",
    "rank_crashes": "rank 1: ProcessFailure",
    "rank_raises": "rank 1: KeyError",
    "slow_rank": "rank 1: OperationTimeout",
    "unmatched_send": "rank 1: UnfinishedWork",
    "wrong_reduce_op": "rank 1: InvalidArgument",
    "wrong_size": "rank 1: TensorShapeMismatch",
}
