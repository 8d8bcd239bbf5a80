"""The assertEqual family and the comparison functions."""

import enum
import math
import re
from collections import OrderedDict
from fractions import Fraction

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import tensor

import disttest

INF, NAN = math.inf, math.nan
case = disttest.TestCase()
seeded = settings(max_examples=150, derandomize=True, database=None, deadline=None)


class Access(enum.Flag):
    READ = 1
    WRITE = 2


def passes(assertion, *args, **kwargs):
    try:
        assertion(*args, **kwargs)
    except AssertionError:
        return False
    return True


def equal(*args, **kwargs):
    verdict = passes(case.assertEqual, *args, **kwargs)
    assert passes(case.assertNotEqual, *args, **kwargs) is not verdict
    return verdict


def sparse(indices, values, size=(4,)):
    return torch.sparse_coo_tensor([indices], values, size, check_invariants=True)


def int8(*values):
    return tensor(values, dtype=torch.int8)


EQUAL = {
    "tensor and number": (tensor([2.0]), 2.000001),
    "within the tolerance": (tensor([1.0, 2.0]), tensor([1.0, 2.000005])),
    "empty tensors": (torch.empty(0, 3), torch.empty(0, 3, dtype=torch.int64)),
    "other dtypes": (tensor([1, 2]), tensor([1.0, 2.0])),
    "bool tensors": (tensor([True, False]), tensor([True, False])),
    "NaN in the same places": (tensor([NAN, 1]), tensor([NAN, 1])),
    "complex": (tensor([1 + 1j]), tensor([1 + 1.000001j])),
    "with gradients": (torch.ones(2, requires_grad=True) * 2, torch.full((2,), 2.0)),
    "sparse, one uncoalesced": (sparse([2, 0, 2], [1.0, 5, 2]), sparse([0, 2], [5.0, 3])),
    "sparse CSR": (torch.eye(2).to_sparse_csr(), torch.eye(2).to_sparse_csr()),
    "strings": ("ab", "ab"),
    "sets": ({1, 2}, frozenset({2, 1})),
    "dicts in any order": ({"a": 1.0, "b": [2]}, OrderedDict(b=(2,), a=1.000001)),
    "list and tuple": ([1, [tensor(2.0)]], (1, (2,))),
    "tensor and list": (tensor([[1, 2]]), [[1, 2]]),
    "arrays": (np.array([[1.0, 2.0]]), np.array([[1.0, 2.000001]])),
    "numpy scalars": (np.float32(0.5), np.array(0.5)),
    "huge numbers": (10**400, 10**400),
    "flags": (Access.READ, Access.READ),
    "anything else": (None, None),
}
UNEQUAL = {
    "tensor and number": (tensor([2.0]), 2.1),
    "many elements and a number": (tensor([2.0, 2.0]), 2.0),
    "no relative tolerance": (tensor([1e6]), tensor([1e6 + 1])),
    "shapes": (torch.ones(2, 3), torch.ones(3, 2)),
    "no broadcasting": (torch.ones(2), torch.ones(1)),
    "empty shapes": (torch.empty(0, 3), torch.empty(0, 4)),
    "NaN in other places": (tensor([NAN, 1]), tensor([1, NAN])),
    "infinite tensors": (tensor([INF]), tensor([INF])),
    "int8 below": (int8(1), int8(5)),
    "int8 that wraps": (int8(-128), int8(0)),
    "an integer does not truncate": (tensor([1]), tensor([1.9])),
    "a narrow integer does not wrap": (int8(1), tensor([257])),
    "a bool does not saturate": (tensor([True]), tensor([2])),
    "the imaginary part counts": (tensor([1.0]), tensor([1 + 1j])),
    "large integers": (tensor([2**62]), tensor([2**62 + 1])),
    "the ends of int64": (tensor([2**63 - 1]), tensor([-(2**63)])),
    "sparse and dense": (sparse([0], [1.0]), tensor([1.0, 0, 0, 0])),
    "sparse indices": (sparse([0], [1.0]), sparse([1], [1.0])),
    "sparse values": (sparse([0], [1.0]), sparse([0], [2.0])),
    "strings": ("ab", "ab "),
    "string and list": ("ab", ["a", "b"]),
    "sets are exact": ({1.0}, {1.000001}),
    "dict keys": ({"a": 1}, {"a": 1, "b": 2}),
    "dict values": ({"a": 1}, {"a": 2}),
    "dict and its keys": ({"a": 1}, ["a"]),
    "two ordered dicts": (OrderedDict(a=1, b=2), OrderedDict(b=2, a=1)),
    "lengths": ([1], [1, 1]),
    "array and number": (np.array([1, 1]), 1),
    "numpy integers do not wrap": (np.uint8(0), np.int64(256)),
    "infinite numbers": (INF, INF),
    "NaN numbers": (NAN, NAN),
    "tensor and None": (tensor([1]), None),
    "flags": (Access.READ, Access.WRITE),
}


@pytest.mark.parametrize("name", EQUAL)
def test_equal(name):
    x, y = EQUAL[name]
    assert equal(x, y)
    assert equal(y, x)


@pytest.mark.parametrize("name", UNEQUAL)
def test_unequal(name):
    x, y = UNEQUAL[name]
    assert not equal(x, y)
    assert not equal(y, x)


def test_y_is_rounded_to_the_float_type_of_x():
    assert equal(tensor([0.1]).half(), tensor([0.1]), 0)
    assert not equal(tensor([INF]).half(), tensor([1e10]), allow_inf=True)


@pytest.mark.parametrize("wrap", [float, tensor, lambda value: {"a": [tensor([1.0, value])]}])
def test_allow_inf_needs_the_same_infinity(wrap):
    assert equal(wrap(INF), wrap(INF), allow_inf=True)
    assert not equal(wrap(INF), wrap(-INF), allow_inf=True)
    assert not equal(wrap(INF), wrap(1.0), INF, allow_inf=True)


def test_the_tolerance_is_inclusive_and_reaches_nested_values():
    assert disttest.TestCase.precision == 1e-5
    assert equal({"a": [tensor([1.0])]}, {"a": [tensor([1.5])]}, 0.5)
    assert not equal(True, False, 5)
    assert not equal(sparse([0], [1.0]), sparse([1], [1.0]), 5)

    class Loose(disttest.TestCase):
        precision = 0.5

    assert passes(Loose().assertEqual, 1, 1.5)


@pytest.mark.parametrize("prec", [-1, NAN, [1]])
def test_a_bad_tolerance_is_refused(prec):
    with pytest.raises((TypeError, ValueError), match="prec must be"):
        case.assertNotEqual(1, 2, prec)


@pytest.mark.parametrize("how", [{"prec": "why"}, {"message": "why"}, {"msg": "why"}])
def test_the_message_says_where_what_and_why(how):
    with pytest.raises(AssertionError) as raised:
        case.assertEqual({"w": [tensor([[1, 2, 3]])]}, {"w": [tensor([[1, 9, 4]])]}, **how)
    assert str(raised.value) == (
        "at ['w'][0]: 2 of 3 elements differ by more than 1e-05; "
        "the worst is at [0, 1]: 2 != 9 : why"
    )
    with pytest.raises(AssertionError, match=r"are equal .* : why"):
        case.assertNotEqual(1, 1, **how)


def test_diffs_are_never_shortened():
    lines = "".join(f"line {number}\n" for number in range(500))
    with pytest.raises(AssertionError, match=r"(?s)-line 499\n.*\+LINE 499\n"):
        case.assertEqual(lines, lines.upper())
    assert (case.maxDiff, case.longMessage) == (None, True)


def test_almost_equal_prefers_places_then_delta_then_precision():
    assert passes(case.assertAlmostEqual, 1, 1.009, places=2, delta=0)
    assert not passes(case.assertAlmostEqual, 1, 1.02, places=2, delta=1)
    assert passes(case.assertAlmostEqual, tensor([1.0]), tensor([1.4]), places=0, delta=0.5)
    assert passes(case.assertAlmostEqual, 1, 1.000005)
    assert not passes(case.assertAlmostEqual, 1, 1.00005)
    assert passes(case.assertAlmostEqual, INF, INF, allow_inf=True)


def test_tensors_slow_equal():
    assert passes(case.assertTensorsSlowEqual, tensor([[1.0]]), tensor([[1.000001]]))
    assert passes(case.assertTensorsSlowEqual, tensor([1.0]), tensor([1.5]), 0.5)
    assert not passes(case.assertTensorsSlowEqual, tensor([1.0, 2]), tensor([1.0, 2.1]))
    assert not passes(case.assertTensorsSlowEqual, torch.ones(0, 1), torch.ones(0, 2), 5)


INTEGER_TYPES = [torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64]


@st.composite
def integer_pairs(draw):
    tensors = []
    for dtype in (draw(st.sampled_from(INTEGER_TYPES)) for _ in range(2)):
        low, high = torch.iinfo(dtype).min, torch.iinfo(dtype).max
        value = draw(st.integers(low, high))
        if tensors and draw(st.booleans()):
            value = min(high, max(low, tensors[0].item() + draw(st.integers(-3, 3))))
        tensors.append(tensor([value], dtype=dtype))
    return tensors


@seeded
@given(integer_pairs(), st.integers(0, 300))
def test_integer_tensors_agree_with_exact_arithmetic(pair, prec):
    x, y = pair
    assert equal(x, y, prec) is (abs(x.item() - y.item()) <= prec)


ELEMENTS = st.sampled_from([NAN, INF, -INF]) | st.integers(-8, 8).map(lambda n: n / 4)


@seeded
@given(st.lists(st.tuples(ELEMENTS, ELEMENTS), max_size=3), st.integers(0, 4), st.booleans())
def test_float_tensors_agree_with_the_rule_for_each_element(pairs, prec, allow_inf):
    def same(a, b):
        if math.isnan(a) or math.isnan(b):
            return math.isnan(a) and math.isnan(b)
        if math.isinf(a) or math.isinf(b):
            return allow_inf and a == b
        return abs(Fraction(a) - Fraction(b)) <= prec

    x, y = tensor(pairs).reshape(-1, 2).unbind(1)
    assert equal(x, y, prec, allow_inf=allow_inf) is all(same(a, b) for a, b in pairs)


NESTS = st.recursive(
    st.just(None),
    lambda inner: (
        st.lists(inner, min_size=1, max_size=3)
        | st.dictionaries(st.sampled_from("abc"), inner, min_size=1)
    ),
    max_leaves=8,
)


def filled(nest, values):
    if isinstance(nest, dict):
        return {key: filled(inner, values) for key, inner in nest.items()}
    return [filled(inner, values) for inner in nest] if nest else tensor([next(values)])


@pytest.mark.parametrize(
    "check", [case.assertEqual, disttest.check_state_dict_equal, disttest.assert_hf_output_close]
)
@settings(seeded, max_examples=50)
@given(nest=NESTS, data=st.data())
def test_one_changed_leaf_is_found_in_any_nest(check, nest, data):
    values = [1.0] * repr(nest).count("None")
    original = filled({"top": nest}, iter(values))
    assert passes(check, original, filled({"top": nest}, iter(values)))
    values[data.draw(st.integers(0, len(values) - 1))] = 1.1
    assert not passes(check, original, filled({"top": nest}, iter(values)))


def test_assert_equal_and_assert_not_equal():
    for b, same in [(tensor([1, 1]), True), (tensor([1]), True), (tensor([1, 2]), False)]:
        assert passes(disttest.assert_equal, tensor([1, 1]), b) is same
        assert passes(disttest.assert_not_equal, tensor([1, 1]), b) is not same


def test_assert_close_and_its_loose_form():
    assert disttest.assert_close is torch.testing.assert_close
    assert passes(disttest.assert_close_loose, tensor(1.0), tensor(1.0015))
    assert not passes(disttest.assert_close_loose, tensor(1.0), tensor(1.003))
    assert not passes(disttest.assert_close_loose, tensor(1.0), tensor(1.0015), rtol=0)


def test_state_dicts_dtypes_at_any_depth():
    first, second = {"a": {"b": [torch.ones(1).half()]}}, {"a": {"b": [torch.ones(1)]}}
    assert passes(disttest.check_state_dict_equal, first, second, ignore_dtype=True)
    assert not passes(disttest.check_state_dict_equal, first, second)


def test_state_dicts_devices():
    # The meta device is the only other one that needs no GPU. It has no values to move.
    first, second = {"a": torch.ones(1)}, {"a": torch.ones(1, device="meta")}
    with pytest.raises(AssertionError, match="device"):
        disttest.check_state_dict_equal(first, second, ignore_device=False)
    assert passes(disttest.check_state_dict_equal, first, second)


@pytest.mark.parametrize(
    "check", [disttest.check_state_dict_equal, disttest.assert_hf_output_close]
)
@pytest.mark.parametrize(
    ("other", "message"),
    [
        ([tensor([1.0]), 3, 4], "a.b: the lengths differ"),
        ([tensor([2.0]), 3], "a.b.0: Tensor-likes are not close"),
        ([tensor([1.0, 1.0]), 3], "a.b.0: The values for attribute 'shape'"),
        ([tensor([1.0]), 4], "a.b.1: 3 != 4"),
        ([1.0, 3], "a.b.0: tensor([1.]) != 1.0"),
    ],
)
def test_a_failure_names_its_path(check, other, message):
    with pytest.raises(AssertionError, match=re.escape(message)):
        check({"a": {"b": [tensor([1.0]), 3]}}, {"a": {"b": other}})
    with pytest.raises(AssertionError, match=re.escape("only in the second: ['c']")):
        check({"a": 1}, {"a": 1, "c": 1})


def test_hf_outputs_options():
    check = disttest.assert_hf_output_close
    first, second = {"a": [{"time": 1, "x": tensor(1.0)}]}, {"a": ({"time": 2, "x": tensor(1.1)},)}
    assert passes(check, first, second, ignore_keys=["time"], atol=0.2)
    with pytest.raises(AssertionError, match=r"^model\.a\.0\.x: "):
        check(first, second, ignore_keys=["time"], track_name="model")
    assert not passes(check, {"time": 1}, {}, ignore_keys=["time"])
    with pytest.raises(TypeError, match="ignore_keys must be a list"):
        check(first, second, ignore_keys="time")
