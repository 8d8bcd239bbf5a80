"""A pytest plugin that notes, as the first two readings, when the controller lists the tests."""

import os
import time


def note() -> None:
    if os.environ.get("MASTER_PORT", "0") == "0":  # A rank has a real port.
        with open(os.environ["READINGS"], "a", encoding="utf-8") as file:
            print(time.monotonic(), file=file)


def pytest_sessionstart() -> None:
    note()


def pytest_collection_finish() -> None:
    note()
