"""A pytest plugin that notes, as the first reading, when the controller has listed the tests."""

import os
import time


def pytest_collection_finish() -> None:
    if "RANK" not in os.environ or os.environ["MASTER_PORT"] == "0":  # A rank has a real port.
        with open(os.environ["READINGS"], "a", encoding="utf-8") as file:
            print(time.monotonic(), file=file)
