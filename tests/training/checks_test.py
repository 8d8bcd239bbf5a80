"""The checks of replicas, data and backward passes, on real ranks."""

import importlib.util
import re
from pathlib import Path

import pytest

from tests.support.runs import marked_line, run_disttest

REPLICAS, DATA, SAMPLERS, OWN_SPLITS, OUTSIDE = (
    Path(__file__).parent / "scenarios" / f"{each}.py"
    for each in ("replicas", "data", "samplers", "own_splits", "outside_ddp")
)
LINES = {
    "made": marked_line(REPLICAS, "wrapped", "made"),
    "forward": marked_line(REPLICAS, "backward", "forward"),
    "step": marked_line(REPLICAS, "train", "step"),
    "master step": marked_line(REPLICAS, "with_master_weights", "step"),
    "ZeRO step": marked_line(REPLICAS, "own_zero", "step"),
    "step of both": marked_line(OUTSIDE, "train", "step"),
    "loop": marked_line(DATA, "train", "loop"),
    "zip": marked_line(DATA, "train_on_two", "loop"),
    "evaluation": marked_line(DATA, "evaluate", "loop"),
    "skipped": marked_line(DATA, "skip", "forward"),
}
REDUCTIONS = ("one_by_one", "flattened", "in_buckets")
# The ranks, the line, the parameter, the step, and words of the cause.
MISMATCHES = {
    "gradient": ("rank 0", "step", "2.bias", "step 2", "other gradients"),
    "then_a_caught_error": ("rank 0", "step", "2.bias", "step 2", "other gradients"),
    "rate": ("rank 2", "step", "0.weight", "step 1", "learning rate was 0.2, but 0.1"),
    "skipped_step": ("rank 1", "step", "0.weight", "step 3", "skipped that step (3 steps"),
    "hybrid_rank_never_steps": (
        "rank 1",
        "step",
        "0.weight",
        "step 1",
        "(0 steps in all, against 3",
    ),
    "master_weights": ("rank 2", "master step", "0.weight", "step 2", "learning rate was 0.2"),
    "own_zero": ("rank 0", "ZeRO step", "0.weight", "step 3", ""),
    "round_ddp": ("ranks 0-2", "forward", "0.weight", "step 3", "this forward pass went round"),
    "wrapper_is_discarded": ("ranks 0-2", "forward", "0.weight", "step 1", "went round DDP"),
    "no_sync_and_then_a_large_call": ("ranks 0-2", "step", "0.weight", "step 1", "no_sync()"),
    "no_optimizer": ("rank 2", "made", "0.weight", "step 1", ""),
    "changed_after_join": ("rank 0", "made", "0.weight", "step", "outside the optimizer's"),
    "first_rank_loads_and_all_evaluate": ("rank 0", "made", "0.weight", "step 3", "outside the"),
    "first_rank_resumes": ("rank 0", "forward", "0.weight", "before step 1", "outside the"),
    "by_hand_skipped_step": ("rank 1", "step", "0.weight", "step 2", "skipped that step (2 steps"),
    "by_hand_first_rank_loads": ("rank 0", "step", "0.weight", "step 3", "outside the"),
    "unfrozen_late": ("ranks 1-2", "step", "0.weight", "step 1", "frozen or absent"),
}


@pytest.fixture(scope="module")
def run():
    scenarios = REPLICAS, DATA, SAMPLERS, OWN_SPLITS, OUTSIDE
    return run_disttest(*scenarios, "-Werror::disttest.CollectiveWarning")


def summary(run, test, start, line):
    """What follows the ranks, the kind and the line, which it checks."""
    case = run[f"test_bug_{test}"]
    head, found, rest = case.first_line.partition(f"{LINES[line]}: ")
    assert head.startswith(start) and found, case.text
    return rest


def test_legal_programs_pass(run):
    assert run.not_passed("test_legal") == {}


@pytest.mark.parametrize("test", MISMATCHES)
def test_a_mismatch_names_the_parameter_the_step_and_the_cause(run, test):
    ranks, line, name, since, cause = MISMATCHES[test]
    words = summary(run, test, f"{ranks}: ReplicaMismatch", line)
    assert words.startswith(f"{name} has differed") and f"since {since}" in words
    assert cause in words


@pytest.mark.parametrize(
    ("test", "name", "since"),
    [
        ("head", "Linear's weight", "step 1"),
        ("unseeded_head", "Linear's weight", "before step 1"),
        ("head_that_is_only_broadcast_and_a_loss_that_is_logged", "Linear's weight", "step 1"),
        ("unseeded_head_averaged_by_hand", "Linear's weight", "before step 1"),
        ("head_with_metrics", "Linear's weight", "step 1"),
        ("head_beside_a_comm_hook", "Linear's weight", "step 1"),
        ("head_after_get_state_dict", "Sequential's 1.weight", "step 1"),
        ("scale_in_no_module", "the optimizer's parameter number 3", "step 1"),
        ("head_in_the_second_of_two_optimizers", "Linear's weight", "step 1"),
        ("temperature_of_a_contrastive_loss", "Temperature's logit_scale", "step 1"),
    ],
)
def test_a_parameter_that_ddp_was_not_given(run, test, name, since):
    words = summary(run, test, "rank 1: ReplicaMismatch", "step of both")
    assert words.startswith(f"{name} has differed")
    assert f"since {since}: it is outside the module that DDP wraps" in words


def test_a_shard_that_keeps_the_gradient_of_gathered_features_is_told_to_return_it(run):
    case = run["test_bug_split_classifier_that_returns_no_gradient"]
    assert ": ReplicaMismatch at " in case.first_line and "nn.functional.all_gather" in case.text


def test_a_long_run_has_a_range_of_steps_with_the_right_one(run):
    since = summary(run, "long_run", "rank 1: ReplicaMismatch", "step").partition("since ")[2]
    steps = list(map(int, re.findall(r"\d+", since.partition(":")[0])))
    assert steps[0] <= 120 <= steps[-1] < steps[0] + 200
    assert "skipped" in since


def test_a_load_is_not_taken_for_the_average_of_local_sgd(run):
    reports = run.not_passed("test_bug_no_sync_around_a_load").values()
    assert ["no_sync()" in each.partition("\n")[0] for each in reports] == [True, True]


def test_a_last_load_on_all_ranks_hides_no_drift(run):
    lines = [each.partition("\n")[0] for each in run.not_passed("test_bug_hidden_by").values()]
    assert len(lines) == 2, run.output
    for line in lines:
        assert f"{LINES['forward']}: until they all loaded one rank's weights" in line
        assert "since step 2: this forward pass went round DDP" in line


def test_replicas_that_were_never_equal(run):
    for test in ("unseeded", *(f"by_hand_unseeded[{each}-gloo-w3]" for each in REDUCTIONS)):
        assert "began with different values" in run[f"test_bug_{test}"].first_line


def test_replicas_that_a_hook_of_the_users_keeps_apart_are_not_checked(run):
    line = run["test_unknown_own_hook"].first_line
    assert ": NotChecked at " in line and "comm hook" in line


def test_batches_that_a_cuda_graph_trains_on_are_not_checked(run):
    line = run["test_unknown_batches_of_replays[split-gloo-w2]"].first_line
    assert ": NotChecked at " in line and f"{LINES['loop']}: " in line and "CUDA graph" in line
    assert ": SameData at " in run["test_unknown_batches_of_replays[whole-gloo-w2]"].first_line


def test_a_rank_that_raised_is_not_blamed_for_the_step_that_it_missed(run):
    case = run["test_raises_before_its_last_step"]
    assert case.first_line.startswith("rank 1: ZeroDivisionError")
    assert "ReplicaMismatch" not in case.text


@pytest.mark.parametrize(
    ("test", "start"),
    [
        ("same_data_with_noise_of_its_own", "ranks 0-1: SameData"),
        ("same_data_after_a_teacher", "ranks 0-1: SameData"),
        ("same_data_flattened_with_noise", "ranks 0-1: SameData"),
        ("same_data_trained_in_eval_mode", "ranks 0-1: SameData"),
        ("same_data_under_fsdp", "ranks 0-1: SameData"),
        ("same_data_under_fsdp1", "ranks 0-1: SameData"),
        ("same_data_averaged_by_hand", "ranks 0-1: SameData"),
        ("same_data_averaged_in_a_stack", "ranks 0-1: SameData"),
        ("same_data_on_two_of_three", "ranks 0, 2: SameData"),
        ("same_data_in_the_second_epoch", "ranks 0-1: SameData"),
        ("workers_of_a_stream_that_is_cut_short", "ranks 0-1: SameData"),
        ("same_data_in_slots", "ranks 0-1: SameData"),
        ("same_data_in_graphs", "ranks 0-1: SameData"),
        ("same_shuffle_of_its_own_sampler_behind_a_transform", "ranks 0-1: SameShuffle"),
        ("same_shuffle_of_new_samplers", "ranks 0-1: SameShuffle"),
        ("same_shuffle_in_persistent_workers", "ranks 0-1: SameShuffle"),
    ],
)
def test_wrong_data_is_named_at_its_loop(run, test, start):
    assert summary(run, test, start, "loop")


@pytest.mark.parametrize(
    ("test", "ranks", "cause"),
    [
        ("seeds", "0-2", "with seed 0 at epoch 0, but rank 1 shuffles with seed 1 at epoch 0"),
        ("epochs", "0-1", "with seed 0 at epoch 3, but rank 1 shuffles with seed 0 at epoch 0"),
        ("one_shuffle", "0-1", "rank 0 does not shuffle, but rank 1 shuffles"),
        ("uneven_subsets", "0-1", "ranks 0-1 split different Subsets"),
        ("subsets", "0-1", "ranks 0-1 split different Subsets"),
        ("seeds_under_fsdp1", "0-1", "but rank 1 shuffles with seed 1"),
        ("later_orders", "0-1", "have the data set's samples in different orders"),
        ("local_rank", "0-3", "the sampler makes 4 shares, but the ranks take only 2"),
        *(
            (f"orders[{kind}-gloo-w2]", "0-1", "ranks 0-1 have the data set's samples in different")
            for kind in ("tensor", "array", "paths", "subset", "second_part")
        ),
    ],
)
def test_samplers_that_do_not_fit_are_named_with_their_cause(run, test, ranks, cause):
    assert cause in summary(run, f"split_by_{test}", f"ranks {ranks}: SamplerMismatch", "loop")


def test_shares_that_overlap_are_found_however_they_are_made(run):
    names = [name.removeprefix("test_bug_") for name in run.cases if "_bug_overlap" in name]
    assert len(names) == 9
    for name in names:
        assert ": SamplerMismatch at " in run[f"test_bug_{name}"].first_line, name
        assert "overlap, and so leave samples out" in summary(run, name, "ranks 0-", "loop")
    words = summary(run, "overlap_in_a_short_pass", "ranks 0-1", "loop")
    assert words.endswith("of the 192 that they took in one pass, only 143 differ")


@pytest.mark.parametrize("mix", ["concatenated", "in_turn", "accumulated"])
def test_a_loader_without_a_sampler_is_found_beside_one_with(run, mix):
    test = f"one_of_two_loaders_is_not_split[{mix}-gloo-w2]"
    assert "gave the same batches, 8 in a row" in summary(run, test, "ranks 0-1: SameData", "zip")


def test_counted_padding_is_a_warning(run):
    words = summary(run, "padding", "ranks 0-1: CollectiveWarning", "evaluation")
    assert "repeats 1 of the 7 samples" in words


@pytest.mark.parametrize(
    ("test", "rank", "line", "passes"),
    [
        ("and_finish", 0, "skipped", 2),
        ("of_the_last", 1, "skipped", 5),
        ("with_logging", 1, "skipped", 2),
        ("with_buffers", 1, "skipped", 2),
        ("under_fsdp", 1, "skipped", 2),
        ("before_the_forward_pass", 1, "loop", 2),
    ],
)
def test_a_skipped_backward_pass_is_traced_back(run, test, rank, line, passes):
    words = summary(run, f"skip_{test}", f"rank {rank}: ", line)
    assert words.startswith(f"skipped a backward pass: it fell out of step after {passes} of them")


def test_a_skip_on_all_ranks_is_not_blamed_for_a_later_bug(run):
    case = run["test_bug_lone_call_after_all_skipped"]
    assert case.outcome == "failed" and "skipped a backward pass" not in case.text


@pytest.mark.parametrize("library", ["pandas", "datasets"])
def test_a_table_must_be_shuffled_with_a_seed(library):
    if not importlib.util.find_spec(library):
        pytest.skip(f"needs {library}")
    run = run_disttest(DATA.with_name("tables.py"), "-k", library)
    assert run[f"test_table[{library}-0-gloo-w2]"].outcome == "passed", run.output
    assert "samples in different orders" in run[f"test_table[{library}-None-gloo-w2]"].first_line
