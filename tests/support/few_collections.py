"""A pytest plugin for the project's own test processes, which spares them garbage collections.

With torch loaded, those slow its import by a third, and the exit by a second.
"""

import gc

gc.set_threshold(100_000)


def pytest_sessionfinish():
    gc.freeze()
