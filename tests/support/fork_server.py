"""Runs `python -m MODULE` in a fork of a process that has imported torch and pytest already.

The fork has nothing of disttest's loaded, and has its own variables and streams.
"""

import atexit
import contextlib
import functools
import gc
import importlib
import os
import pickle
import runpy
import select
import socket
import subprocess
import sys
import tempfile
import threading
import traceback

# What the launcher would set before it imports torch.
_THREADS = dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1")
_FOR_EVERY_RUN = ("torch.distributed", "numpy.random", "pytest", "pdb", "unittest.mock")
_LONGEST_REQUEST = 1 << 17
_lock = threading.Lock()


def run(module, args, cwd, variables, stdin, timeout, server_variables, preload=()):
    """Like subprocess.run: returns the exit code, and stdout with stderr.

    `preload` names further modules that the fork has.
    """
    with tempfile.TemporaryFile() as keyboard:
        keyboard.write(stdin.encode())
        keyboard.seek(0)
        (output, output_far), (code, code_far) = os.pipe(), os.pipe()
        request = pickle.dumps((module, args, os.path.abspath(cwd), variables))
        with _lock:
            server = _server(tuple(server_variables.items()), preload)
            socket.send_fds(server, [request], [keyboard.fileno(), output_far, code_far])
    os.close(output_far)
    os.close(code_far)
    with open(output, "rb", buffering=0) as printed, open(code) as ending:
        text = b""
        while select.select([printed], [], [], timeout)[0]:
            if not (more := printed.read(1 << 16)):
                return int(ending.read()), text.decode(errors="replace").replace("\r\n", "\n")
            text += more
    raise subprocess.TimeoutExpired([module, *args], timeout, text)


@functools.cache
def _server(variables, preload):
    near, far = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    with far:
        if preload:  # A fork of the plain server becomes this one.
            socket.send_fds(_server(variables, ()), [pickle.dumps(preload)], [far.fileno()])
            atexit.register(near.close)
            return near
        process = subprocess.Popen(
            [sys.executable, "-P", __file__, str(far.fileno())],
            env=_THREADS | dict(variables),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            pass_fds=[far.fileno()],
        )
    atexit.register(lambda: (near.close(), process.wait()))
    return near


def _serve(connection, preload):
    gc.disable()
    for name in preload:
        importlib.import_module(name)
    gc.freeze()
    gc.enable()
    while (message := socket.recv_fds(connection, _LONGEST_REQUEST, 3))[0]:
        request, fds, *_ = message
        if os.fork() == 0:
            connection.close()
            if len(fds) == 1:
                _serve(socket.socket(fileno=fds[0]), pickle.loads(request))
            _run_and_report(pickle.loads(request), *fds)
        for fd in fds:
            os.close(fd)
        with contextlib.suppress(ChildProcessError):
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass
    os._exit(0)


def _run_and_report(request, keyboard, output, code):
    """Waits for the run, so that the server need not."""
    if (pid := os.fork()) == 0:
        for source, target in ((keyboard, 0), (output, 1), (output, 2)):
            os.dup2(source, target)
        for fd in (keyboard, output, code):
            os.close(fd)
        _run_module(*request)
    os.close(output)
    try:
        os.write(code, str(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])).encode())
    finally:
        os._exit(0)


def _run_module(module, args, cwd, variables):
    code = 1
    try:
        os.chdir(cwd)
        added = variables["PYTHONPATH"].removesuffix(os.environ["PYTHONPATH"])
        sys.path[:0] = [cwd, *map(os.path.abspath, filter(None, added.split(os.pathsep)))]
        os.environ.clear()
        os.environ.update(variables)
        tempfile.tempdir = None
        sys.argv[1:], sys.orig_argv[1:] = args, ["-m", module, *args]
        runpy.run_module(module, run_name="__main__", alter_sys=True)
        code = 0
    except SystemExit as leaving:
        code = int(leaving.code or 0)
    except BaseException:
        traceback.print_exc()
    finally:
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(code)


if __name__ == "__main__":
    _serve(socket.socket(fileno=int(sys.argv[1])), _FOR_EVERY_RUN)
