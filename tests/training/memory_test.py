"""What a rank keeps of its weights, and how it sums them up."""

import torch

from disttest._observer.training.history import MOST_STATES, History
from disttest._platform import tensors
from disttest._protocol.training import Change, Weights


def states(checksums):
    history = History()
    for step, checksum in enumerate(checksums):
        history.add(checksum, Weights(0, step, step, step, Change.STEP, None, ()))
    return history.states()


def test_long_histories_are_bounded_and_still_meet_near_where_they_part():
    one = states(range(60_000))
    other = states([*range(100, 40_000), *range(-30_000, 0)])
    assert max(len(one), len(other)) <= MOST_STATES
    shared = {each.checksum for each in one} & {each.checksum for each in other}
    assert 39_700 < max(shared) < 40_000


def test_a_checksum_sees_one_bit_in_any_dtype_size_and_offset():
    for dtype in (torch.bool, torch.bfloat16, torch.float32, torch.complex64):
        for part in (slice(0, 1), slice(1, 4), slice(0, 8), slice(1, 9, 2)):
            values = torch.zeros(9, dtype=dtype)
            before = tensors.checksum([values[part]])
            values.view(torch.uint8)[part.start * dtype.itemsize] = 1
            assert tensors.checksum([values[part]]) != before


def test_tensors_without_values_are_not_read():
    freed = torch.ones(4)
    freed.untyped_storage().resize_(0)
    for each in (freed, torch.ones(4, device="meta"), torch.nn.UninitializedParameter()):
        assert tensors.plain_parts(each) == []
