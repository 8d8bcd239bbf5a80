"""Simulated nodes: their variables, folders, devices and reports."""

from pathlib import Path

import pytest

from disttest._platform.gpu.placement import Placement
from disttest._protocol.places import Place
from tests.support.runs import marked_line, run_disttest, run_module

SCENARIO = Path(__file__).parent / "scenarios" / "simulated.py"


@pytest.fixture(scope="module")
def report_dir(tmp_path_factory):
    return tmp_path_factory.mktemp("report")


@pytest.fixture(scope="module")
def run(report_dir):
    return run_disttest(SCENARIO, f"--report-dir={report_dir}")


def test_correct_tests_pass_and_only_several_nodes_change_the_id(run):
    assert {name for name, outcome in run.outcomes.items() if outcome == "passed"} == {
        "test_variables[gloo-w4]",
        "test_variables[gloo-w4-n2]",
        "test_variables[gloo-w4-n4]",
        "test_a_nodes_folder_lasts_through_the_phases[gloo-w4-n2]",
        "test_kill_node[gloo-w4-n2]",
        "test_kill_node_wants_a_node[gloo-w4-n2]",
    }, run.output


def test_reports_name_the_nodes(run, report_dir):
    line = run["test_bug_downloads_on_rank_0_only"].first_line
    assert line.startswith("ranks 2-3 on node 1: FileNotFoundError")
    assert marked_line(SCENARIO, "test_bug_downloads_on_rank_0_only") in line
    deadlock = run["test_bug_local_rank_for_rank"]
    assert deadlock.first_line.startswith("rank 3 on node 1: Deadlock")
    assert "ranks 0-2  nodes 0-1  waiting" in deadlock.text
    (page,) = report_dir.glob("*/report.html")
    assert "node 1</th></tr><tr><th>rank 2</th>" in page.read_text().replace("\n", "")
    assert "on node 1: MissedFault" in run["test_bug_kill_node_never_strikes"].first_line


def test_a_world_that_does_not_divide_is_refused(run):
    says = "a world of 3 does not divide evenly among 2 nodes"
    assert run["test_bug_uneven"].outcome == "error"
    assert says in run["test_bug_uneven"].text
    refused = run_module("pytest", "--disttest-world-size=3", "--disttest-simulate-nodes=2")
    assert refused.code == 4
    assert says in refused.output


@pytest.mark.parametrize(
    ("arguments", "outcome", "says"),
    [
        (["--simulate-nodes=3"], "skipped", "needs 2 nodes, not 3"),
        (["--target-nodes=1,2"], "skipped", "needs 2 nodes, not 1"),
        (["--target-nodes=1"], "error", "Add 2 to `nodes`"),
    ],
)
def test_the_option_wins_over_the_marker(tmp_path, arguments, outcome, says):
    test = tmp_path / "one_test.py"
    test.write_text("import pytest\n@pytest.mark.distributed(nodes=2)\ndef test_it(): pass\n")
    run = run_module("pytest", test, *(each.replace("--", "--disttest-") for each in arguments))
    assert run["test_it"].outcome == outcome
    assert says in run["test_it"].text


def placed(devices, layout):
    placement = Placement(devices, sum(layout), len(layout))
    places = [Place.of(rank, layout) for rank in range(sum(layout))]
    variables = list(map(placement.variables, places))
    hosts = [each.get("NCCL_HOSTID") for each in variables]
    return (
        [each["CUDA_VISIBLE_DEVICES"] for each in variables],
        list(map(placement.index, places)),
        list(map(hosts.index, hosts)),
    )


def test_each_node_has_its_own_devices_and_is_a_host_to_nccl():
    assert placed("abcd", (2, 2)) == (["a,b", "a,b", "c,d", "c,d"], [0, 1, 0, 1], [0, 0, 2, 2])
    assert placed("ab", (2, 2)) == (["a", "a", "b", "b"], [0] * 4, [0, 1, 2, 3])
    assert placed("a", (2, 2)) == (["a"] * 4, [0] * 4, [0, 1, 2, 3])


def test_each_mig_slice_is_one_ranks_only_device_and_a_host_to_nccl():
    assert placed(["MIG-a", "MIG-b"], (2,)) == (["MIG-a", "MIG-b"], [0, 0], [0, 1])


@pytest.mark.parametrize("nodes", [1, 2])
def test_a_conftest_may_choose_the_temporary_folder(tmp_path, nodes):
    (tmp_path / "conftest.py").write_text(
        "import os, tempfile\nos.environ.pop('TMPDIR', None)\ntempfile.tempdir = os.getcwd()\n"
    )
    (tmp_path / "one_test.py").write_text(
        "import os, tempfile\ndef test_it(): assert tempfile.gettempdir() == os.getcwd()\n"
    )
    run = run_disttest(f"--simulate-nodes={nodes}", cwd=tmp_path)
    assert list(run.outcomes.values()) == ["passed"], run.output
