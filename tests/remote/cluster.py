"""A Remote Execution API cluster on loopback: BuildGrid, PostgreSQL, buildbox and two pools."""

import contextlib
import json
import os
import signal
import subprocess
import tempfile
import time
from pathlib import Path

import psutil

HERE = Path(__file__).absolute().parent
# tests/remote/run installs these.
PYTHON_TOOLS = HERE.parents[1] / "build" / "ci" / "buildgrid"
NATIVE_TOOLS = HERE.parents[1] / "build" / "ci" / "servers"
POOLS = ["cpu", "cpu", "gpu"]
PATIENCE = 180


def listeners(process):
    return {
        connection.laddr
        for connection in psutil.Process(process.pid).net_connections("tcp")
        if connection.status == psutil.CONN_LISTEN
    }


class Cluster:
    def __init__(self, folder, stack):
        self._folder = folder
        self._stack = stack
        self._journal = folder / "journal"
        self._journal.touch()
        (buildbox,) = PYTHON_TOOLS.glob("lib/*/site-packages/buildstream/subprojects/buildbox")
        path = [buildbox, PYTHON_TOOLS / "bin", NATIVE_TOOLS / "bin", os.environ["PATH"]]
        self._variables = os.environ | {"PATH": os.pathsep.join(map(str, path))}
        self.servers = []

        self.cache = self._start_cache()
        self._variables["CACHE_URL"] = f"http://{self.cache}"
        self._variables["DATABASE_URL"] = self._start_database()
        self.scheduler = self._start_scheduler()
        for number, pool in enumerate(POOLS):
            self._start_worker(f"worker{number}", pool)

    def actions(self):
        """The pool and the outputs of each action that has run."""
        return [json.loads(line) for line in self._journal.read_text("utf-8").splitlines()]

    def _start(self, name, *command):
        with (self._folder / f"{name}.log").open("wb") as log:
            # setpriv ends the server if this process is killed.
            process = subprocess.Popen(
                ["setpriv", "--pdeathsig=TERM", *map(str, command)],
                env=self._variables,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=subprocess.STDOUT,
            )
        self._stack.callback(_stop, process)
        self.servers.append(process)
        return process

    def _run(self, *command):
        done = subprocess.run(command, env=self._variables, capture_output=True, text=True)
        assert done.returncode == 0, f"{command} failed:\n{done.stdout}{done.stderr}"

    def _wait_for(self, name, process, ready):
        """These servers announce nothing, so they are asked until they answer."""
        deadline = time.monotonic() + PATIENCE
        while process.poll() is None and time.monotonic() < deadline:
            if answer := ready():
                return answer
            time.sleep(0.1)
        raise RuntimeError(f"{name} did not start:\n{(self._folder / f'{name}.log').read_text()}")

    def _address(self, name, process):
        (address,) = self._wait_for(name, process, lambda: listeners(process))
        return f"127.0.0.1:{address.port}"

    def _start_cache(self):
        options = ["--bind=127.0.0.1:0", "--cache-failures=false", self._folder / "cas"]
        return self._address("cache", self._start("cache", "buildbox-casd", *options))

    def _start_database(self):
        data = self._folder / "database"
        # PostgreSQL refuses to run as root.
        as_user = ["unshare", "--map-user=1000", "--map-group=1000"] if os.geteuid() == 0 else []
        self._run(*as_user, "initdb", "--no-sync", "--auth=trust", "--username=grid", data)
        options = ["-D", data, "-F", "-h", "", "-k", self._folder]
        process = self._start("database", *as_user, "postgres", *options)
        probe = [NATIVE_TOOLS / "bin" / "pg_isready", "-q", "-h", self._folder]
        self._wait_for("database", process, lambda: subprocess.call(probe) == 0)
        return f"postgresql+psycopg2://grid@/postgres?host={self._folder}"

    def _start_scheduler(self):
        self._run("bgd", "migrate", "apply", self._variables["DATABASE_URL"])
        process = self._start("scheduler", "bgd", "server", "start", HERE / "buildgrid.yml")
        return self._address("scheduler", process)

    def _start_worker(self, name, pool):
        system = [Path(path) for path in ("/usr", "/bin", "/lib", "/lib64", "/etc")]
        mounts = [(path.resolve(), path) for path in system if path.exists()]
        # An empty file hides the host's Python, so that only the hermetic one can run.
        hidden = self._folder / "empty"
        hidden.touch()
        pythons = [Path(folder, "python3").resolve() for folder in ("/usr/bin", "/usr/local/bin")]
        mounts += [
            (hidden, seen / python.relative_to(real))
            for real, seen in mounts
            for python in pythons
            if python.is_relative_to(real) and python.exists()
        ]
        runner = ["buildbox-run", f"--remote=http://{self.cache}"]
        runner += [f"--ro-bind-mount={real}:{seen}" for real, seen in dict.fromkeys(mounts)]
        worker = [PYTHON_TOOLS / "bin" / "python", HERE / "worker.py"]
        self._start(name, *worker, self.scheduler, pool, self._journal, *runner)


def _stop(process):
    family = []
    if process.poll() is None:
        leader = psutil.Process(process.pid)
        family = [leader, *leader.children(recursive=True)]
        leader.terminate()
        psutil.wait_procs([leader], timeout=10)
    for member in family:
        with contextlib.suppress(psutil.NoSuchProcess):
            member.kill()
    process.wait()


@contextlib.contextmanager
def running_cluster():
    with contextlib.ExitStack() as stack:
        # SIGTERM unwinds like Ctrl-C, so that the gigabyte of cache is removed.
        previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
        stack.callback(signal.signal, signal.SIGTERM, previous)
        # Not pytest's tmp_path: the path of the database's socket must be short.
        folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="disttest-remote-"))
        yield Cluster(Path(folder), stack)
