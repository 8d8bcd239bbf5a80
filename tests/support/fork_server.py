"""Runs `python -m MODULE` in a fork of a process that has imported torch already.

The fork has nothing of disttest's or pytest's loaded, and has its own variables and streams.
"""

import atexit
import contextlib
import functools
import gc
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
_LONGEST_REQUEST = 1 << 17
_lock = threading.Lock()


def run(module, args, cwd, variables, stdin, timeout, server_variables):
    """Like subprocess.run: returns the exit code, and stdout with stderr."""
    with tempfile.TemporaryFile() as keyboard:
        keyboard.write(stdin.encode())
        keyboard.seek(0)
        (output, output_far), (code, code_far) = os.pipe(), os.pipe()
        request = pickle.dumps((module, args, os.path.abspath(cwd), variables))
        with _lock:
            server = _server(tuple(server_variables.items()))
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
def _server(variables):
    near, far = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    with far:
        process = subprocess.Popen(
            [sys.executable, "-P", __file__, str(far.fileno())],
            env=_THREADS | dict(variables),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            pass_fds=[far.fileno()],
        )
    atexit.register(lambda: (near.close(), process.wait()))
    return near


def _serve(connection):
    gc.disable()
    import torch.distributed  # noqa: F401

    gc.freeze()
    gc.enable()
    while (message := socket.recv_fds(connection, _LONGEST_REQUEST, 3))[0]:
        request, (keyboard, output, code), *_ = message
        if os.fork() == 0:  # This one waits for the run, so that the server need not.
            connection.close()
            if (pid := os.fork()) == 0:
                for source, target in ((keyboard, 0), (output, 1), (output, 2)):
                    os.dup2(source, target)
                for fd in (keyboard, output, code):
                    os.close(fd)
                _run_module(*pickle.loads(request))
            os.close(output)
            _report_end(pid, code)
        for fd in (keyboard, output, code):
            os.close(fd)
        with contextlib.suppress(ChildProcessError):
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass
    os._exit(0)


def _report_end(pid, code):
    try:
        os.write(code, str(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])).encode())
    finally:
        os._exit(0)


def _run_module(module, args, cwd, variables):
    code = 1
    try:
        os.chdir(cwd)
        os.environ.clear()
        os.environ.update(variables)
        tempfile.tempdir = None
        sys.path.insert(0, cwd)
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
    _serve(socket.socket(fileno=int(sys.argv[1])))
