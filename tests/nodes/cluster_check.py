"""--join-job on two and three hosts, under real torchrun or as from srun. See ./run."""

import contextlib
import functools
import os
import signal
import sys
from pathlib import Path

import pytest

from tests.nodes.hosts import FIRST_ADDRESS, KEY, Cluster, eventually
from tests.support.runs import ROOT, marked_line

ON_HOSTS = Path(__file__).parent / "scenarios" / "on_hosts.py"
ENDLESS = ON_HOSTS.with_name("endless.py")
TASKS = ON_HOSTS.with_name("slurm_tasks.py")
BARRIERS = ROOT / "suites" / "barrier" / "barrier_test.py"


@pytest.fixture(scope="module")
def whole_run(tmp_path_factory):
    with contextlib.closing(
        Cluster(tmp_path_factory.mktemp("job"), 2, [ON_HOSTS, BARRIERS])
    ) as job:
        job.torchrun(2, "--join-job", ON_HOSTS.name, BARRIERS.name, "--case-timeout=100")
        yield job, job.result()


@pytest.fixture
def cluster(tmp_path):
    with contextlib.ExitStack() as clusters:
        yield lambda count, *files: clusters.enter_context(
            contextlib.closing(Cluster(tmp_path, count, files))
        )


def test_each_test_runs_once_on_one_world(whole_run):
    _, run = whole_run
    legal = {name: outcome for name, outcome in run.outcomes.items() if "legal" in name}
    assert legal == {
        "test_legal_one_world[gloo-w4-n2]": "passed",
        "test_legal_first_ranks[gloo-w2]": "passed",
        "test_legal_first_ranks[gloo-w3-n2]": "passed",
        "test_legal_first_ranks[gloo-w8-n2]": "skipped",
        "test_legal_own_group_with_one_rank_on_each_host[gloo-w2-n2]": "passed",
        "test_legal_a_child_on_another_host_sets_the_key[gloo-w4-n2]": "passed",
        "test_legal_kill_node[gloo-w4-n2]": "passed",
        "test_legal_many_calls[gloo-w4-n2]": "passed",
    }, run.output
    barriers = [outcome for name, outcome in run.outcomes.items() if "test_barrier" in name]
    assert sorted(barriers) == ["passed"] * 6 + ["skipped"] * 3, run.output


@pytest.mark.parametrize(
    ("test", "start"),
    [
        ("raises", "rank 3 on node 1 (host-b): AssertionError"),
        ("crashes", "rank 2 on node 1 (host-b): ProcessFailure"),
        ("deadlock", "rank 3 on node 1 (host-b): Deadlock"),
        ("key_is_never_set", "rank 3 on node 1 (host-b): Deadlock"),
        ("mismatch", "rank 2 on node 1 (host-b): TensorShapeMismatch"),
        ("hangs", "rank 3 on node 1 (host-b): OperationTimeout"),
        ("replicas_diverge", "rank 3 on node 1 (host-b): ReplicaMismatch"),
    ],
)
def test_a_failure_names_the_rank_its_host_and_the_line(whole_run, test, start):
    case = whole_run[1][f"test_bug_{test}"]
    assert case.first_line.startswith(start), case.text
    assert f" at {marked_line(ON_HOSTS, f'test_bug_{test}')}" in case.first_line


def test_remote_logs_and_stacks_reach_the_first_host_which_alone_reports(whole_run):
    job, run = whole_run
    first, other = job.hosts
    (log,) = first.project.glob("disttest-report/*/*test_bug_raises*/rank-3.log")
    assert "words of rank 3" in log.read_text()
    assert "time.sleep(1000" in run["test_bug_hangs"].text.partition("Stack of rank 3")[2]
    assert not (other.project / "junit.xml").exists()
    assert "test_bug" not in other.log.read_text()


def test_every_process_exits_with_the_runs_code_and_leaves_nothing(whole_run):
    job, _ = whole_run
    assert [host.exit_codes for host in job.hosts] == [[1, 1], [1, 1]]
    assert [host.left_on_disk() for host in job.hosts] == [[], []]


def test_a_folder_that_is_not_shared_fails_the_test_that_uses_it(whole_run):
    assert "no --shared-dir was given" in whole_run[1]["test_shared_folder"].first_line


def test_plain_pytest_on_three_hosts_with_a_shared_folder(cluster, tmp_path):
    job = cluster(3, ON_HOSTS)
    (shared := tmp_path / "shared").mkdir()
    options = ("-p", "disttest._plugin", "--disttest-join-job", f"--disttest-shared-dir={shared}")
    options = ("--disable-plugin-autoload", *options)
    job.torchrun(2, *options, f"{ON_HOSTS.name}::test_shared_folder", module="pytest")
    run = job.result()
    assert run.outcomes == {"test_shared_folder[gloo-w6-n3]": "passed"}, run.output
    assert [host.exit_codes for host in job.hosts] == [[0, 0]] * 3
    assert list(shared.iterdir()) == []


@pytest.mark.parametrize(("count", "fate"), [(3, "kill"), (2, "cut_link")])
def test_a_lost_host_fails_the_running_test_and_ends_the_run(cluster, count, fate):
    job = cluster(count, ENDLESS)
    job.torchrun(1, "--join-job", ENDLESS.name)
    victim = job.hosts[-1]
    eventually((victim.project / "running").exists)
    getattr(victim, fate)()
    run = job.result()
    assert list(run.outcomes.values()) == ["failed"], run.output
    start = f"rank {count - 1} on node {count - 1} ({victim.name}): HostLost"
    assert run["test_endless"].first_line.startswith(start)
    assert [host.exit_codes for host in job.hosts[:-1]] == [[1]] * (count - 1)
    assert fate == "kill" or "lost the job's first host" in victim.log.read_text()


@pytest.mark.parametrize("victim", ["the first host", "the other host's torchrun"])
def test_no_process_is_left_whichever_is_killed(cluster, victim):
    job = cluster(2, ENDLESS)
    job.torchrun(2, "--join-job", ENDLESS.name, tells_codes=False)
    first, other = job.hosts
    eventually((other.project / "running").exists)
    first.kill() if victim == "the first host" else other.process.send_signal(signal.SIGKILL)
    assert job.result().code != 0
    assert other.left_on_disk() == []


def test_the_listener_is_on_the_jobs_address_alone_and_strangers_do_no_harm(cluster):
    job = cluster(2, ON_HOSTS)
    first, other = job.hosts
    command = (sys.executable, "-m", "disttest", "--join-job", "--world-size=1", ON_HOSTS.name)
    command += ("-k", "many_calls", "--junitxml=junit.xml")
    controller = first.start_task(0, 0, 2, *command, DISTTEST_JOB_PORT=4242)

    def listeners():
        rows = map(str.split, Path(f"/proc/{controller.pid}/net/tcp").read_text().splitlines())
        return [row[1] for row in rows if row[3] == "0A"]

    eventually(listeners)
    assert listeners() == ["01004D0A:1092"]
    stranger = f"""
import os, socket
held = [socket.create_connection(("{FIRST_ADDRESS}", 4242)) for _ in range(300)]
for connection, size in zip(held[-3:], (1, 64, 9999)):
    connection.sendall(os.urandom(size))
"""
    assert other.start(sys.executable, "-c", stranger).wait() == 0
    task = functools.partial(other.start_task, 1, 0, 2, *command, DISTTEST_JOB_PORT=4242)
    assert task(DISTTEST_JOB_KEY=KEY.upper()).wait() == 4
    assert "has another key" in other.log.read_text()
    assert task().wait() == 0
    assert job.result().outcomes == {"test_legal_many_calls[gloo-w1]": "passed"}


def test_bound_tasks_in_unequal_numbers_with_stale_ranks_and_a_late_name(cluster):
    job = cluster(2, TASKS)
    first, other = job.hosts
    cpus = sorted(os.sched_getaffinity(0))[:2]
    stale = {"RANK": 0, "WORLD_SIZE": 5, "LOCAL_RANK": 0}
    command = (sys.executable, "-m", "disttest", "--join-job", "--junitxml=junit.xml", TASKS.name)
    places = [(first, 0), (other, 0), (first, 1), (other, 1), (other, 2)]  # A cyclic distribution.
    tasks = [
        host.start_task(
            *(rank, local_rank, 5, "taskset", "-c", cpus[local_rank % len(cpus)], *command),
            **stale,
            MASTER_ADDR="late",
            ALL_CPUS=cpus,
        )
        for rank, (host, local_rank) in enumerate(places)
    ]
    eventually(lambda: all("does not resolve" in host.log.read_text() for host in job.hosts))
    first.names.write_text("127.0.1.1 late\n")  # As Debian lists a host's own name.
    other.names.write_text(f"{FIRST_ADDRESS} late\n")
    run = job.result()
    assert run.outcomes == {
        "test_all_tasks[gloo-w5-n2]": "passed",
        "test_even_split[gloo-w4-n2]": "passed",
    }, run.output
    assert [task.wait() for task in tasks] == [0] * 5


def test_an_address_that_is_forwarded_to_the_first_host(cluster):
    """It arrives by another interface than that of the default route, which the ranks would use."""
    job = cluster(2, TASKS)
    first, other = job.hosts
    second_network = "ip link add eth1 up type bridge; ip route add default dev eth1"
    assert first.start("sh", "-ec", second_network).wait() == 0
    forwarder = f"""
import select, socket
with socket.create_server(("10.77.0.2", 4242)) as listener:
    ends = listener.accept()[0], socket.create_connection(("{FIRST_ADDRESS}", 4242))
while data := (end := select.select(ends, [], [])[0][0]).recv(2**16):
    ends[end is ends[0]].sendall(data)
"""
    command = (sys.executable, "-m", "pytest", "-p", "disttest._plugin", "--disttest-join-job")
    command += ("--disable-plugin-autoload",)
    variables = {"MASTER_ADDR": "service", "DISTTEST_JOB_PORT": 4242}
    first.start_task(0, 0, 2, *command, **variables)
    eventually(lambda: "does not resolve" in first.log.read_text())
    for host in job.hosts:
        host.names.write_text("10.77.0.2 service\n")
    eventually(lambda: "listening on all addresses" in first.log.read_text())
    other.start(sys.executable, "-c", forwarder)
    assert other.start_task(1, 1, 2, *command, **variables).wait() == 4
    assert job.result().code == 4
    for host in job.hosts:
        assert f"reach host-a at {FIRST_ADDRESS}" in host.log.read_text()
        assert "GLOO_SOCKET_IFNAME=eth0" in host.log.read_text()
