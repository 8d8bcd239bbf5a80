"""The launcher's side of Bazel's test protocol, driven by the variables that Bazel sets."""

import pytest

from tests.support.runs import run_disttest

SUITE = """
import os, pytest, torch, disttest

def test_sum(record_property): record_property("seed", torch.initial_seed())
def test_sum_twice(): pass

@pytest.mark.parametrize("size", ["a b", "c"])
def test_sizes(size): pass

class Group(disttest.DistTestCase):
    def test_make(self): assert os.path.exists(os.environ["MARKER"])
"""


@pytest.fixture
def bazel(tmp_path):
    def run(suite=SUITE, **variables):
        (tmp_path / "suite_test.py").write_text(suite)
        given = {
            "TEST_TARGET": "//pkg:suite_gloo_w2",
            "XML_OUTPUT_FILE": tmp_path / "test.xml",
            "TEST_PREMATURE_EXIT_FILE": tmp_path / "premature",
            "MARKER": tmp_path / "premature",
            "TEST_WARNINGS_OUTPUT_FILE": tmp_path / "warnings",
            "TEST_UNDECLARED_OUTPUTS_DIR": tmp_path / "outputs",
        }
        return run_disttest("suite_test.py", cwd=tmp_path, env=given | variables)

    return run


def names(run):
    return sorted(name.replace("-gloo-w2", "").replace("[gloo-w2]", "") for name in run.cases)


def test_shards_are_disjoint_complete_and_balanced(bazel, tmp_path):
    status = tmp_path / "status"
    shards = [
        bazel(TEST_TOTAL_SHARDS=2, TEST_SHARD_INDEX=index, TEST_SHARD_STATUS_FILE=status)
        for index in range(2)
    ]
    assert [(run.code, len(run.cases)) for run in shards] == [(0, 3), (0, 2)]
    assert len({*names(shards[0]), *names(shards[1])}) == 5
    assert status.exists()
    assert not (tmp_path / "premature").exists()
    assert not (tmp_path / "warnings").exists()


def test_an_empty_shard_passes_and_an_empty_suite_fails(bazel):
    empty_shard = bazel(TEST_TOTAL_SHARDS=9, TEST_SHARD_INDEX=8)
    assert (empty_shard.code, empty_shard.cases) == (0, {})
    assert bazel("def helper(): pass\n", TEST_TOTAL_SHARDS=9, TEST_SHARD_INDEX=8).code == 5


@pytest.mark.parametrize(
    ("test_filter", "expected"),
    [
        ("test_sum", ["test_sum"]),
        ("Group.test_make", ["test_make"]),
        ("suite_test.py::test_sizes[a b-gloo-w2]", ["test_sizes[a b]"]),
        ("sum and not twice or make", ["test_make", "test_sum"]),
        ("Other.test_elsewhere", []),
    ],
)
def test_filter(bazel, test_filter, expected):
    run = bazel(TESTBRIDGE_TEST_ONLY=test_filter)
    assert (run.code, names(run)) == (0, expected)


def test_the_seed_comes_from_bazel_and_is_printed(bazel):
    run = bazel(TEST_RANDOM_SEED=3, TEST_RUN_NUMBER=3, TESTBRIDGE_TEST_ONLY="test_sum")
    assert run["test_sum"].properties["seed"] == "3"
    assert "seed 3" in run.output


def test_fail_fast_and_what_a_failure_leaves(bazel, tmp_path):
    suite = "def test_a(world):\n    print('é', world.rank)\n    assert not world.rank\n"
    run = bazel(suite + "def test_b(): pass\n", TESTBRIDGE_TEST_RUNNER_FAIL_FAST=1, LC_ALL="C")
    assert (run.code, run.outcomes) == (1, {"test_a[gloo-w2]": "failed"})
    assert run["test_a"].text.endswith(
        "Rerun: bazel test //pkg:suite_gloo_w2 '--test_filter=suite_test.py::test_a[gloo-w2]'"
    )
    assert (tmp_path / "outputs" / "report.html").exists()
    (log,) = (tmp_path / "outputs").glob("*/rank-1.log")
    assert log.read_text(encoding="utf-8") == "é 1\n"


def test_bazel_is_warned_when_every_test_was_skipped(bazel, tmp_path):
    run = bazel("import pytest\ndef test_a(): pytest.skip('no')\n")
    assert run.code == 0
    assert (tmp_path / "warnings").read_text() == "Every test was skipped\n"


def test_a_hang_is_explained_before_bazels_timeout(bazel, tmp_path):
    suite = "import time\ndef test_hangs(world):\n    time.sleep(3600 * world.rank)\n"
    run = bazel(suite + "def test_never(): pass\n", TEST_TIMEOUT=25)
    assert run.code == 2
    assert run.outcomes == {"test_hangs[gloo-w2]": "failed", "test_never[gloo-w2]": "skipped"}
    assert run["test_never"].message == "not run: Bazel's timeout of 25 s drew near"
    assert run["test_hangs"].first_line.startswith(
        "rank 1: Interrupted at suite_test.py:3: Bazel's timeout of 25 s drew near"
    )
    assert not (tmp_path / "premature").exists()
