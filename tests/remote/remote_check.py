"""disttest on a real Remote Execution API server. tests/remote/run runs this file."""

import zipfile

import pytest

from tests.bazel.checks.nested_bazel import bazel_in_this_workspace
from tests.remote.cluster import listeners, running_cluster
from tests.support.runs import read_junit

SUITE = "//suites/collectives:collectives_gloo_w2"
FAILING = "//tests/remote/targets:failing_gloo_w2"
HANGING = "//tests/remote/targets:hanging_gloo_w2"
ON_GPU = "//tests/remote/targets:on_gpu_gloo_cuda_w2"
PLAIN_ON_GPU = "//tests/remote/targets:plain_on_gpu"
INTERPRETER = "//tests/remote/targets:interpreter"
TARGETS = [SUITE, FAILING, HANGING, ON_GPU, PLAIN_ON_GPU, INTERPRETER]


@pytest.fixture(scope="module")
def cluster():
    with running_cluster() as cluster:
        yield cluster


@pytest.fixture(scope="module")
def bazel(cluster, tmp_path_factory):
    flags = [
        "--config=remote",
        f"--remote_executor=grpc://{cluster.scheduler}",
        f"--remote_cache=grpc://{cluster.cache}",
        "--remote_download_outputs=all",
        "--jobs=8",
        # GPU targets with the CPU build of torch: enough to see where they are sent.
        "--//tools:gpu",
        "--test_timeout=90,600,600,600",
    ]
    with bazel_in_this_workspace(tmp_path_factory.mktemp("bazel"), flags) as bazel:
        yield bazel


@pytest.fixture(scope="module")
def first_run(bazel):
    run = bazel("test", "--keep_going", *TARGETS)
    assert all(run.results(target) for target in TARGETS), run.output
    return run


def test_the_servers_listen_on_loopback_only(cluster):
    addresses = {address.ip for server in cluster.servers for address in listeners(server)}
    assert addresses and addresses <= {"127.0.0.1", "::ffff:127.0.0.1"}


def test_a_conformance_suite_passes_in_shards(bazel, first_run):
    assert first_run.statuses(SUITE) == ["PASSED", "PASSED"], first_run.output
    assert {r["executionInfo"]["strategy"] for r in first_run.results(SUITE)} == {"remote"}
    first, second = (
        {name for name, case in read_junit(path).items() if case.outcome == "passed"}
        for path in bazel.logs(SUITE).glob("shard_*/test.xml")
    )
    assert first and second and not first & second


def test_the_interpreter_is_the_hermetic_one(first_run):
    assert first_run.statuses(INTERPRETER) == ["PASSED"], first_run.output


def test_a_failure_s_xml_and_rank_logs_come_back(bazel, first_run):
    assert first_run.statuses(FAILING) == ["FAILED"]
    (case,) = read_junit(bazel.logs(FAILING) / "test.xml").values()
    assert "rank 1" in case.first_line and "planted" in case.text
    with zipfile.ZipFile(bazel.logs(FAILING) / "test.outputs" / "outputs.zip") as outputs:
        texts = [outputs.read(name) for name in outputs.namelist()]
    assert any(b"words from rank 1" in text for text in texts)


def test_a_hang_is_explained_before_the_worker_kills_it(bazel, first_run):
    assert first_run.statuses(HANGING) == ["FAILED"], first_run.output
    ((name, case),) = read_junit(bazel.logs(HANGING) / "test.xml").items()
    assert name.startswith("test_one_rank_never_returns")
    assert "rank 1" in case.first_line and "hanging.py" in case.text


def test_actions_reach_only_their_pool(cluster, first_run):
    def pools(word):
        actions = cluster.actions()
        return {action["pool"] for action in actions if word in " ".join(action["outputs"])}

    assert pools("on_gpu_gloo_cuda_w2/") == pools("plain_on_gpu/") == {"gpu"}
    for word in ("generated.txt", "_gloo_w2/", "interpreter/"):
        assert pools(word) == {"cpu"}


def test_a_gpu_worker_without_a_gpu_is_a_failure(bazel, first_run):
    assert first_run.statuses(ON_GPU) == ["FAILED"]
    assert "GPU" in (bazel.logs(ON_GPU) / "test.infrastructure_failure").read_text()


def test_the_second_run_is_a_cache_hit(cluster, bazel, first_run):
    executed = len(cluster.actions())
    assert bazel("clean").code == 0
    run = bazel("test", SUITE)
    assert run.code == 0, run.output
    assert [r["executionInfo"].get("cachedRemotely") for r in run.results(SUITE)] == [True, True]
    assert len(cluster.actions()) == executed
