"""This workspace under Bazel's other commands: run, coverage and the queries."""

import os

import pytest

from tests.bazel.checks.nested_bazel import ROOT, bazel_in_this_workspace, rerun_arguments
from tests.bazel.checks.terminal import Terminal
from tests.support.runs import read_junit

PACKAGE = "tests/bazel/targets"


@pytest.fixture(scope="module")
def bazel(tmp_path_factory):
    with bazel_in_this_workspace(tmp_path_factory.mktemp("workspace")) as bazel:
        yield bazel


def test_run_gives_a_rank_s_debugger_the_terminal(bazel):
    terminal = Terminal(bazel.command("run", f"//{PACKAGE}:debugged_gloo_w2"), ROOT)
    try:
        terminal.read_until("(Pdb rank 1)")
        terminal.type("p f'I am rank {world.rank}'")
        terminal.read_until("I am rank 1")
        terminal.type("continue")
        terminal.read_until("1 passed")
        assert terminal.exit_code() == 0
    finally:
        os.close(terminal.descriptor)


def test_the_launcher_target_takes_paths_from_where_it_is_run(bazel):
    run = bazel("run", "//tools:launcher", "--", f"{PACKAGE}/covered.py", "--world-size=1", "-v")
    assert run.code == 0 and "test_role[gloo-w1] PASSED" in run.output, run.output


def test_a_gpu_target_named_alone_says_what_it_needs(bazel):
    run = bazel("test", f"//{PACKAGE}:covered_nccl_w2")
    assert run.code != 0 and "needs_config_gpu" in run.output


@pytest.mark.parametrize(("command", "expression"), [("query", "deps(//...)"), ("cquery", "//...")])
def test_the_whole_workspace_can_be_queried(bazel, command, expression):
    run = bazel(command, expression)
    assert run.code == 0 and "//suites/ddp:ddp_gloo_w2" in run.output, run.output[-3000:]


def test_editing_the_readme_reruns_only_the_test_that_reads_it(bazel):
    run = bazel("query", "kind(_test, rdeps(//..., //:README.md))")
    found = [line for line in run.output.splitlines() if line.startswith("//")]
    assert found == ["//tests/adoption:manual_test"], run.output


def test_the_config_for_sanitize_reaches_the_launcher(bazel):
    target = f"//{PACKAGE}:flagged_gloo_w2"
    run = bazel("test", "--config=sanitize", target, "--test_arg=--mode=it's bad")
    assert "--test_arg=--sanitize" in rerun_arguments(run), run.output


def test_the_rerun_line_repeats_each_test_arg_and_fails_again(bazel):
    target, given = f"//{PACKAGE}:flagged_gloo_w2", ["--test_arg=--mode=it's bad", "--test_arg=-v"]
    arguments = rerun_arguments(bazel("test", target, *given))
    test = "test_fails_in_one_mode[gloo-w2]"
    assert arguments == ["test", target, f"--test_filter={PACKAGE}/flagged.py::{test}", *given]
    assert bazel(*arguments).statuses(target) == ["FAILED"]
    cases = read_junit(bazel.logs(target) / "test.xml")
    assert {name: case.outcome for name, case in cases.items()} == {test: "failed"}


def test_an_absl_flag_and_its_value_must_be_one_word(bazel):
    run = bazel("test", f"//{PACKAGE}:flagged", "--test_arg=--mode", "--test_arg=3")
    assert run.code != 0 and "write --mode=3" in run.output


def test_each_number_of_nodes_has_a_target(bazel):
    run = bazel("test", f"//{PACKAGE}:split")
    assert run.code == 0, run.output

    def passed(suffix):
        cases = read_junit(bazel.logs(f"//{PACKAGE}:split_{suffix}") / "test.xml")
        return [name for name, case in cases.items() if case.outcome == "passed"]

    assert passed("gloo_w2") == ["test_anywhere[gloo-w2]"]
    assert passed("gloo_w2_n2") == ["test_anywhere[gloo-w2-n2]", "test_on_two_nodes[gloo-w2-n2]"]


def test_an_interrupted_run_has_every_test_in_its_xml(bazel):
    run = bazel("test", f"//{PACKAGE}:interrupted")
    cases = read_junit(bazel.logs(f"//{PACKAGE}:interrupted_gloo_w2") / "test.xml")
    assert {name: (case.outcome, case.message) for name, case in cases.items()} == {
        "test_first": ("failed", "interrupted: SIGTERM arrived"),
        "test_second": ("skipped", "not run: SIGTERM arrived"),
    }, run.output


def test_a_filter_that_matches_nothing_passes_with_a_warning(bazel):
    run = bazel("test", f"//{PACKAGE}:flagged", "--test_filter=test_pases")
    assert run.code == 0, run.output
    logs = bazel.logs(f"//{PACKAGE}:flagged_gloo_w2")
    for name in ("test.warnings", "test.log"):
        assert "--test_filter=test_pases matches no test" in (logs / name).read_text()


@pytest.fixture(scope="module")
def coverage_of(bazel):
    run = bazel("coverage", f"//{PACKAGE}:covered")
    assert run.code == 0, run.output
    records = (bazel.out / "_coverage" / "_coverage_report.dat").read_text().split("end_of_record")

    def hits(name):
        (record,) = [text for text in records if f"SF:{PACKAGE}/{name}" in text]
        return dict(line[3:].split(",") for line in record.split() if line.startswith("DA:"))

    return hits


def test_coverage_counts_a_file_that_nothing_imported(coverage_of):
    assert coverage_of("unused.py") == {"1": "0", "2": "0"}


def test_coverage_counts_a_line_that_only_rank_1_runs(coverage_of):
    hits = coverage_of("roles.py")
    assert {int(number) for number, count in hits.items() if int(count)} == {1, 2, 3, 4, 6}
    assert hits["5"] == "0"
