"""Hosts for a job: each has its own network, name, temporary disk and copy of the project."""

import contextlib
import itertools
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil

from tests.support.runs import PATIENCE, Run, read_junit, user_environment

FIRST_ADDRESS = "10.77.0.1"
KEY = "a key that has enough characters"
# Each host mounts its own there. For a longer TMPDIR, a killed run would leave a link in /tmp.
_DISK = "/dev/shm"
_numbers = itertools.count()
# torchrun hides its workers' exit codes, so each worker is started through this.
_TELLS_CODE = 'trap : TERM; "$@"; code=$?; echo $code >"exit-$RANK"; exit $code'


def ip(*arguments):
    subprocess.run(["ip", *map(str, arguments)], check=True)


def eventually(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


class Host:
    def __init__(self, node, folder, bridge, files):
        self.name = f"host-{'abc'[node]}"
        self.project = folder / self.name
        self.project.mkdir()
        for file in files:
            shutil.copy(file, self.project)
        self.names = shutil.copy(folder / "hosts", self.project / "hosts")
        self._cable = f"{bridge}-{node}"
        self._holder = subprocess.Popen(
            ["unshare", "--net", "--uts", "--mount", "sh", "-c", "echo; read line"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        self._holder.stdout.readline()
        pid = self._holder.pid
        self._network = os.readlink(f"/proc/{pid}/ns/net")
        ip("link", "add", "name", self._cable, "type", "veth", "peer", "name", "eth0", "netns", pid)
        ip("link", "set", self._cable, "master", bridge, "up")
        setup = (
            f"hostname {self.name}; ip link set lo up; ip link set eth0 up; "
            f"ip address add 10.77.0.{node + 1}/24 dev eth0; mount -t tmpfs disk {_DISK}; "
            f"mount --bind {self.names} /etc/hosts"
        )
        subprocess.run(self.command("sh", "-ec", setup), check=True)

    def command(self, *words):
        enter = ["nsenter", f"-t{self._holder.pid}", "-n", "-u", "-m", f"--wd={self.project}"]
        return [*enter, *map(str, words)]

    def start(self, *words, **variables):
        variables = {"DISTTEST_JOB_KEY": KEY, "TMPDIR": _DISK, **variables}
        with self.log.open("a") as log:
            self.process = subprocess.Popen(
                self.command(*words), env=user_environment(**variables), stdout=log, stderr=log
            )
        return self.process

    def start_task(self, rank, local_rank, size, *words, **variables):
        """As srun would, on a job of host-a and host-b."""
        node = "ab".index(self.name[-1])
        slurm = {"PROCID": rank, "LOCALID": local_rank, "NODEID": node, "STEP_NUM_TASKS": size}
        variables |= {f"SLURM_{name}": value for name, value in slurm.items()}
        task = ("sh", "-c", 'SLURM_TASK_PID=$$ exec "$@"', "sh")
        return self.start(*task, *words, SLURM_STEP_NODELIST="host-[a-b]", **variables)

    @property
    def log(self):
        return self.project / "log"

    @property
    def exit_codes(self):
        return [int(path.read_text()) for path in sorted(self.project.glob("exit-*"))]

    def processes(self):
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(OSError, psutil.Error):
                is_here = os.readlink(f"/proc/{process.pid}/ns/net") == self._network
                if is_here and process.pid != self._holder.pid:
                    found.append(process)
        return found

    def left_on_disk(self):
        return [
            path.name for path in Path(f"/proc/{self._holder.pid}/root{_DISK}").glob("disttest*")
        ]

    def kill(self):
        """Each process in this namespace is one that the test started there."""
        while processes := self.processes():
            for number, process in itertools.product((signal.SIGSTOP, signal.SIGKILL), processes):
                with contextlib.suppress(psutil.Error):
                    process.send_signal(number)

    def cut_link(self):
        ip("link", "set", self._cable, "nomaster")

    def close(self):
        self.kill()
        self._holder.communicate()


class Cluster:
    def __init__(self, folder, count, files):
        has_way_out = len(Path("/proc/net/route").read_text().splitlines()) > 1
        assert not has_way_out, "run this with tests/nodes/run, which gives it a network of its own"
        bridge = f"job{os.getpid() % 1000}x{next(_numbers)}"
        ip("link", "add", "name", bridge, "up", "type", "bridge")
        addresses = [f"10.77.0.{node + 1} host-{letter}" for node, letter in enumerate("abc")]
        (folder / "hosts").write_text("\n".join(["127.0.0.1 localhost", *addresses, ""]))
        self.hosts = [Host(node, folder, bridge, files) for node in range(count)]

    def torchrun(self, each, *arguments, module="disttest", tells_codes=True):
        worker = [sys.executable, "-m", module, "--junitxml=junit.xml", *arguments]
        worker = ["sh", "-c", _TELLS_CODE, "sh", *worker] if tells_codes else worker
        for node, host in enumerate(self.hosts):
            host.start(
                *(sys.executable, "-m", "torch.distributed.run", f"--nnodes={len(self.hosts)}"),
                *(f"--node-rank={node}", f"--nproc-per-node={each}", "--no-python"),
                *(f"--master-addr={FIRST_ADDRESS}", "--master-port=29500", *worker),
                SLURM_JOB_ID=node,  # As an old job may leave them in a shell.
                SLURM_STEP_NUM_TASKS=1,
            )

    def result(self):
        """The first host's, once no process is left on any."""
        first = self.hosts[0]
        eventually(lambda: not any(host.processes() for host in self.hosts))
        xml = first.project / "junit.xml"
        return Run(
            first.process.wait(), first.log.read_text(), read_junit(xml) if xml.exists() else {}
        )

    def close(self):
        for host in self.hosts:
            host.close()
