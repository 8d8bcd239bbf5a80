"""--same-as-one-rank passes correct splits, names what differs first, and never passes blind."""

import re
from pathlib import Path

import numpy
import pytest
import torch

import disttest
from disttest._platform import shards
from disttest._record import round_off
from disttest._record.entries import Piece, RankStep
from disttest._record.precision import epsilon_of_call
from disttest._record.record import RankLog, Record
from disttest._record.sketch import Sketch
from disttest._record.training import Kind, Training
from tests.support.doc_examples import assert_shown, consoles, write_examples
from tests.support.runs import marked_line, run_disttest

SCENARIO = Path(__file__).parent / "scenarios" / "training.py"
PAGE = "parallel-model.md"
SCRIPT = """
import torch, torch.distributed as dist, disttest
dist.init_process_group("gloo")
print("said once")
disttest.track(total=dist.get_world_size() / 2)
"""
NOTE_THE_CONTROLLER = """
import os, pathlib

def pytest_report_header():
    pathlib.Path("controller").write_text(str(os.getpid()))
"""
SIGNAL_WHEN_ALONE = """
import os, pathlib, signal, disttest
earlier = []

def test_first():
    earlier.append(1)

def test_tracks(world):
    disttest.track(loss=1.0)
    if not earlier:
        if world.rank == 0:
            os.kill(int(pathlib.Path("controller").read_text()), signal.SIGTERM)
        signal.pause()
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("one_rank")


@pytest.fixture(scope="module")
def run(folder):
    examples = write_examples(PAGE, folder)
    return run_disttest(SCENARIO, *examples, "--same-as-one-rank", "--rootdir=.", cwd=folder)


def test_correct_splits_pass_and_the_summary_counts_what_was_compared(run):
    assert run.not_passed("test_legal") == run.not_passed("test_no_training") == {}
    assert "disttest: the same as one rank: 5 of the tests" in run.output
    assert "not compared with one rank: 1 of the tests, since they neither train" in run.output


@pytest.mark.parametrize(
    ("test", "pattern"),
    [
        ("initial_weights", "the initial weights of fused.weight differ"),
        ("data", "step 1: the data differ: the ranks lack 4 samples"),
        ("output", "step 1: the output of the module out differs"),
        ("gradient", r"step 1: the gradient of 2\.weight .* round-off .*: 2\.0, the world size"),
        ("clipping", "step 1: the clipping differs"),
        ("learning_rate", r"step 1: the learning rate of 0\.weight is 0\.2, and 0\.1 on one"),
        ("lost_update_in_bfloat16", r"step 1: the update of 0\.weight .* It is zero"),
        ("last_update_not_broadcast", r"after the last step: the change of 0\.weight .* is zero"),
        ("shard_changed_at_the_end", r"after the last step: the change of 0\.weight differs"),
        ("buffer", r"after the last step: the buffer 2\.mean differs"),
        ("padding_takes_no_blame", r"from the loss onward.* 0\.5, 1 over the"),
        ("steps", "^rank 1: .* took 1 step, and 2 on one rank"),
        ("tracked", "the tracked value count is 4, and 8 on one rank"),
    ],
)
def test_the_first_difference_is_named(run, test, pattern):
    case = run[f"test_{test}"]
    assert "TrainingMismatch" in case.first_line and re.search(pattern, case.first_line), case.text
    has_own_line = test.startswith(("tracked", "padding"))
    assert marked_line(SCENARIO, f"test_{test}" if has_own_line else "train") in case.first_line


def test_the_report_says_what_agreed(run):
    agreed = "the initial weights; the data; every module's output; 5 of 6 gradients"
    assert f"What still agreed: {agreed}" in run["test_gradient"].text


def test_the_page_plots_each_layer(run, folder):
    page = next(folder.glob("disttest-report/*/report.html")).read_text("utf-8")
    section = page.partition("::test_gradient[")[2].partition("</section>")[0]
    rows = re.findall(r"<th>([^<]+)</th><td><i.*?<b( class=\"past\")?", section, re.S)
    assert [(layer, bool(past)) for layer, past in rows] == [
        ("0", False),
        ("2", True),
        ("&lt;i&gt;", False),
    ]


@pytest.mark.parametrize(
    ("test", "reason", "remedy"),
    [
        ("dropout", "the module 2 (Dropout) draws random numbers", "Set its dropout"),
        ("unplaced", "out.weight of ranks 0-1, with shape [8, 300], cannot", "cut the shard"),
        ("no_repeat", "two runs differ in the initial values of 0.bias", "Seed every"),
        ("no_repeat_of_a_tracked_value", "two runs differ in the tracked value load", "Seed every"),
        ("nan", "becomes NaN, on one rank too", "Keep the training finite"),
        ("infinity_in_a_large_tensor", "logits is NaN, or is a large tensor", "nan_to_num"),
        ("fewer_bits_than_one_rank", "in fewer bits than one rank does", "the same precision"),
        ("own_generator", "the module 2 (Noise) draws random numbers", "noise to 0"),
        ("overflow", "gradients overflowed and a step was skipped", "a lower init_scale"),
        ("no_step_is_seen", "has an optimizer, but no step was seen", "outside torch.compile"),
        ("cuda_graph", "runs in a CUDA graph", "Turn CUDA graphs off"),
        ("chaos", "in step 1 the round-off is so large", "in float32"),
        ("too_large", "passed the limit of 2 steps in step 3", "at most 2 steps"),
        ("needs_two_ranks", "on one rank the test fails: AssertionError", "at world size 1"),
        ("marked_and_idle", "neither trains nor tracks", "disttest.track"),
    ],
)
def test_what_cannot_be_judged_does_not_pass(run, test, reason, remedy):
    case = run[f"test_{test}"]
    assert "NotChecked" in case.first_line and reason in case.first_line, case.text
    assert remedy in case.text


def test_a_mismatch_can_be_allowed_or_expected(run):
    assert (run["test_allowed"].outcome, run["test_expected"].outcome) == ("passed", "xfailed")
    assert "allowed findings: 1 TrainingMismatch" in run.output


def test_the_manual_shows_the_real_report(run):
    [(_, shown)] = consoles(PAGE)
    assert_shown(shown, run["test_train"].text)


def test_a_script_is_compared_and_its_output_is_shown_once(tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    xml = {"XML_OUTPUT_FILE": tmp_path / "junit.xml"}
    run = run_disttest("run", "--same-as-one-rank", "train.py", cwd=tmp_path, env=xml)
    assert run.code == 1 and "TrainingMismatch at train.py:5" in run.output, run.output
    assert run.output.count("said once") == 2


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (("run", "--same-as-one-rank", "--", "true"), "cannot apply to a command"),
        (("--same-as-one-rank", "--no-diagnosis", SCENARIO), "leave out --no-diagnosis"),
    ],
)
def test_what_cannot_work_is_refused(arguments, words, tmp_path):
    run = run_disttest(*arguments, cwd=tmp_path, env={"XML_OUTPUT_FILE": tmp_path / "junit.xml"})
    assert run.code == 4 and words in run.output, run.output


def test_a_signal_in_the_run_apart_from_other_tests_is_no_failure_of_that_run(tmp_path):
    (tmp_path / "conftest.py").write_text(NOTE_THE_CONTROLLER)
    (tmp_path / "alone_test.py").write_text(SIGNAL_WHEN_ALONE)
    run = run_disttest("--same-as-one-rank", cwd=tmp_path)
    assert "SIGTERM arrived" in run["test_tracks"].first_line, run.output
    assert "failed when it ran alone" not in run.output


def test_track_takes_only_numbers_and_tensors():
    disttest.track(loss=1.5, count=numpy.int64(3), logits=torch.ones(2))
    with pytest.raises(TypeError, match="metrics is a dict"):
        disttest.track(metrics={"loss": 1.5})


def training_with(*gradients):
    """One parameter, whose gradient in each step has only that value."""
    log, ones = RankLog(), Piece(Sketch.whole(numpy.ones(4)), (), 0, round_off.FLOAT32)
    for number, value in enumerate(gradients):
        gradient = ones._replace(values=ones.values * value)
        log.steps.append(RankStep(number, None, {"w": ones}, {"w": gradient}, {"w": ones}))
    return Training(Record([log]))


def test_a_router_that_tips_in_one_step_may_tip_in_the_next_but_hides_no_doubling():
    measured = round_off.RoundOff(training_with(1, 1, 1, 1, 1))
    measured.add(training_with(1, 1.6, 1, 1, 1))

    def is_real(step, value):
        values = Sketch.whole(numpy.full(4, value))
        return measured.difference(Kind.GRADIENT, "w", step, values).is_real

    assert not is_real(2, 1.5)
    assert is_real(2, 2.0) and is_real(0, 1.5) and is_real(4, 1.5)


@pytest.mark.parametrize("setting", ["highest", "medium"])
def test_the_precision_of_float32_is_that_which_products_really_have(setting):
    values = torch.rand(256, 256, generator=torch.Generator().manual_seed(0)) + 1
    torch.set_float32_matmul_precision(setting)
    try:
        product = values @ torch.eye(256)
        epsilon = epsilon_of_call(torch.nn.Identity(), product, is_outermost=True)
    finally:
        torch.set_float32_matmul_precision("highest")
    error = float((product - values).abs().max())
    assert epsilon == pytest.approx(max(2 * error, round_off.FLOAT32), rel=0.1)


@pytest.mark.parametrize("shape", [(300, 40), (6, 50, 30), (8, 70, 3, 3)], ids=str)
def test_a_sketch_sees_each_element_and_adds_up_over_shards(shape):
    whole = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    sketch, changed = Sketch.of(whole, shape), whole.clone()
    changed.view(-1)[1234] += 1
    assert (Sketch.of(changed, shape) - sketch).norm == pytest.approx(1, rel=1e-3)
    assert sketch.norm == pytest.approx(float(whole.norm()), rel=0.2)
    for dim in range(len(shape)):
        total = sketch.zeros()
        for indices in torch.arange(shape[dim]).chunk(3):
            places = [indices if at == dim else torch.arange(n) for at, n in enumerate(shape)]
            total += Sketch.of(part := whole.index_select(dim, indices), shape, places)
            rows = Sketch.of(part, part.shape).rows(dim, shape)
            assert shards.find(rows, sketch.rows(dim, shape)).tolist() == indices.tolist()
        assert (total - sketch).norm < 1e-6 * sketch.norm
