"""--check-resume names the crash point and the cause, and lets correct trainers pass."""

import re
import shlex
from pathlib import Path

import pytest
import torch

from tests.support.doc_examples import assert_shown, consoles, write_examples
from tests.support.runs import ROOT, run_disttest

SUITE = ROOT / "benchmarks" / "programs" / "resume_suite.py"
UNUSUAL = Path(__file__).parent / "scenarios" / "unusual.py"
SHARDED = UNUSUAL.with_name("sharded.py")
# The benchmark runs the others too.
CHOSEN = (
    "(unusual and not ends_the_session) or sharded.py "
    "or (test_state and (scheduler or dropout or in_place or other_name or twin)) "
    "or test_train or removes_first or live_tensors or test_untrained "
    "or (test_loader and twin)"
)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("run")


@pytest.fixture(scope="module")
def run(folder):
    files = (SUITE, UNUSUAL, SHARDED, *write_examples("resume.md", folder))
    return run_disttest(*files, "--check-resume", "-k", CHOSEN, cwd=folder)


def case(run, fault):
    (found,) = [each for name, each in run.cases.items() if f"[{fault}:" in name]
    return found


def test_each_fault_is_one_finding_with_its_cause(run):
    planted = {name: each for name, each in run.cases.items() if ": " in name}
    assert len(planted) == 9, run.output
    for name, each in planted.items():
        assert each.first_line.startswith("rank 0: ResumeMismatch at "), each.text
        assert re.search(r": (.*)-gloo", name)[1] in each.first_line


def test_correct_trainers_pass(run):
    assert run.not_passed("test_legal") == run.not_passed("test_untrained[twin") == {}
    assert run.not_passed("test_untrained_at_another_size[twin") == {}
    assert run.not_passed("test_state[twin") == run.not_passed("test_loader[twin") == {}
    assert re.search(r"test_loader\[twin-gloo-w2] was resumed from \d+ crash points", run.output)


def test_the_report_has_the_point_the_folder_and_a_timeline(run, folder):
    failure = case(run, "in_place")
    assert re.search(r"resume_suite.py:\d+, via torch's save", failure.first_line)
    assert "after a kill when rank 0 had opened last.pt for writing" in failure.first_line
    logs = folder / re.search(r"^Logs: (.*)", failure.text, re.M)[1]
    assert (logs / "crash-point-1+0" / "last.pt").read_bytes() == b""
    assert 'class="failed" title="1+0: rank 0 had' in (logs.parent / "report.html").read_text()


def test_the_rerun_line_tries_only_the_points_that_it_needs(run, folder):
    failure = case(run, "removes_first")
    command = shlex.split(re.search(r"^Rerun: disttest (.*)", failure.text, re.M)[1])
    again = run_disttest(*command, cwd=folder)
    assert case(again, "removes_first").first_line == failure.first_line
    assert "was resumed from 2 crash points" in again.output


@pytest.mark.parametrize(
    ("test", "kind", "says"),
    [
        ("test_saves_nothing", "NotChecked", "saves nothing in world.tmp_path"),
        ("test_saves_in_a_subprocess", "NotChecked", "copy was changed by a subprocess"),
        ("test_does_not_repeat", "NotChecked", "the test does not repeat"),
        ("test_ending_does_not_repeat", "NotChecked", "empty folder ends with other weights"),
        ("test_bug_in_an_exit_handler", "ResumeMismatch", "had opened 1.npy for writing"),
        ("test_bug_in_when_it_tracks", "ResumeMismatch", "did not track accuracy after step 2"),
        ("test_bug_that_only_the_last_rank_tracks", "ResumeMismatch", "steps was 2, and is now 1"),
        ("test_loses_its_best_weights", "ResumeMismatch", "ends with other weights: Linear#2."),
        ("test_loses_its_best_shards", "ResumeMismatch", "ends with other weights: weight is"),
        ("test_loses_its_gathered_average", "ResumeMismatch", "lost ParameterList.0"),
        ("test_leaves_out_its_ending", "ResumeMismatch", "ends with the weights of the last step"),
        ("test_kills_its_only_phase", "NoSurvivor", "the test's last phase"),
        ("test_races", "FileRace", "nothing orders the two"),
    ],
)
def test_unusual_programs_do_not_pass(run, test, kind, says):
    assert f": {kind}" in run[test].first_line and says in run[test].first_line, run[test].text


@pytest.mark.parametrize("how", ["still_equal", "called", "made_late"])
def test_a_lost_average_is_named(run, how):
    line = run[f"test_loses_its_average[{how}-gloo-w1]"].first_line
    assert ": ResumeMismatch" in line and "lost Linear#2." in line, run.output


def test_the_option_counts_a_test_that_saves_nothing(run):
    assert run["test_ordinary"].outcome == "passed"
    assert "not resumed: 1 of the tests, since they save nothing" in run.output


def test_the_manual_shows_the_real_report(run):
    [(_, shown)] = consoles("resume.md")
    if torch.__version__ >= "2.16":  # It has another error for an empty file.
        shown = shown.replace("EOFError", "UnpicklingError")
    assert_shown(shown, run["test_train"].text)


def test_a_search_that_is_cut_short_reports_what_it_has_found():
    cut = run_disttest(UNUSUAL, "-k", "ends_the_session")
    assert "Also: rank 0: ResumeMismatch" in cut.output, cut.output
    assert "from 2 crash points of 4, and the session ended at 2+0" in cut.output


def test_a_bad_id_is_refused():
    refused = run_disttest(UNUSUAL, "--crash-point=seven")
    assert refused.code != 0 and "must be an id such as" in refused.output
