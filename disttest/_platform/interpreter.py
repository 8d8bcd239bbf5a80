"""Starts a new Python interpreter that has this one's flags and search path."""

from __future__ import annotations

import os
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping
from typing import Any

from disttest._config import hash_seeds
from disttest._protocol.channel import Channel

_BOOT = """
import gc, pickle, sys
gc.disable()  # Until it has imported torch.
with open(int(sys.argv[1]), "rb") as file:
    sys.path[:], sys.argv[:] = pickle.load(file)
    from disttest._config import hash_seeds
    hash_seeds.adopt()
    main, arguments = pickle.load(file)
main(*arguments)
"""
# An xdist worker's ranks are not workers, and no test is running yet.
_DROPPED = ("PYTEST_CURRENT_TEST", "COV_CORE_")


def start(
    main: Callable[..., None],
    *arguments: object,
    hash_seed: int | None,
    variables: Mapping[str, str] = os.environ,
    **how: Any,
) -> tuple[subprocess.Popen[bytes], Channel]:
    """It calls `main` with the descriptor of its end of the channel, and then the arguments."""
    channel, far = Channel.pair()
    flags = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]
    variables = {name: value for name, value in variables.items() if not name.startswith(_DROPPED)}
    with tempfile.TemporaryFile() as file:
        pickle.dump((sys.path, sys.argv), file)
        pickle.dump((main, (far, *arguments)), file)
        file.seek(0)
        process = subprocess.Popen(
            [sys.executable, *flags, "-P", "-c", _BOOT, str(file.fileno())],
            pass_fds=[far, file.fileno()],
            env=variables | hash_seeds.variables(hash_seed),
            **how,
        )
    os.close(far)
    return process, channel
