"""A BuildGrid worker for the checks: it hands each lease to buildbox-run.

worker.py SCHEDULER POOL JOURNAL RUNNER_COMMAND...

It writes a line to JOURNAL for each action: its pool and the outputs that the action made.
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import grpc
from buildgrid._protos.build.bazel.remote.execution.v2.remote_execution_pb2 import ActionResult
from buildgrid._protos.google.devtools.remoteworkers.v1test2 import bots_pb2, bots_pb2_grpc
from buildgrid._protos.google.rpc import code_pb2

POLL_SECONDS = 30


def execute(lease, runner):
    """Completes the lease, and gives the action's result."""
    result = ActionResult()
    with tempfile.TemporaryDirectory() as scratch:
        action_file, result_file = Path(scratch, "action"), Path(scratch, "result")
        action_file.write_bytes(lease.payload.value)
        done = subprocess.run(
            [*runner, f"--action={action_file}", f"--action-result={result_file}"]
        )
        if result_file.exists():
            result.ParseFromString(result_file.read_bytes())
        # A timeout is reported here; without it the scheduler would try the action again.
        status_file = Path(f"{result_file}.error-status")
        if status_file.exists():
            lease.status.ParseFromString(status_file.read_bytes())
        elif done.returncode:
            lease.status.code = code_pb2.FAILED_PRECONDITION
            lease.status.message = f"buildbox-run exited with {done.returncode}"
    lease.result.Pack(result)
    lease.state = bots_pb2.COMPLETED
    return result


def serve(scheduler, pool, journal, *runner):
    bots = bots_pb2_grpc.BotsStub(grpc.insecure_channel(scheduler))
    session = bots_pb2.BotSession(bot_id=f"{pool}-{os.getpid()}", status=bots_pb2.OK)
    session.worker.devices.add(handle="host").properties.add(key="pool", value=pool)
    request = bots_pb2.CreateBotSessionRequest(bot_session=session)
    session = bots.CreateBotSession(request, timeout=POLL_SECONDS, wait_for_ready=True)
    while True:
        for lease in session.leases:
            if lease.state in (bots_pb2.PENDING, bots_pb2.ACTIVE):
                outputs = [file.path for file in execute(lease, runner).output_files]
                with open(journal, "a", encoding="utf-8") as lines:
                    lines.write(json.dumps({"pool": pool, "outputs": outputs}) + "\n")
        request = bots_pb2.UpdateBotSessionRequest(name=session.name, bot_session=session)
        session = bots.UpdateBotSession(request, timeout=POLL_SECONDS)


if __name__ == "__main__":
    serve(*sys.argv[1:])
