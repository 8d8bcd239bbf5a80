"""Stands for a framework between the test and torch. The benchmark installs it as a library."""

import time
from collections.abc import Callable
from typing import Any


def call(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return function(*args, **kwargs)


def poll_for_ever() -> None:
    while True:
        time.sleep(0.1)
