"""Libraries that are kept imported must behave as if each rank had imported them."""

import importlib.util
import os
import sys
import threading

import by_rank
import configured
import copies_variables
import draws
import own_module
import plain.part
import pytest
import rewritten
import sets_variable
import shadowed
import starts_cuda
import starts_thread
import torch.distributed as dist
import tracker
import uses_own_module
import uses_stub

os.environ["LATE"] = "set between the imports"
import plain.late

os.environ["PER_PROCESS"] = str(os.getpid())
import per_process


def from_all(value):
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def expectations(world):
    import asks_for_rank

    assert world.rank == asks_for_rank.RANK
    for values in zip(*from_all((tracker.RUN, *draws.AT_IMPORT)), strict=True):
        assert len(set(values)) == world.size
    with open(f"draws-{os.getpid()}", "w") as file:
        print(*(each.random() for each in (*draws.UNSEEDED, *draws.SEEDED)), file=file)
    assert plain.part.PARENT is plain is sys.modules["plain"]
    assert plain.late.VALUE == "set between the imports"
    assert world.rank == by_rank.RANK
    assert configured.VALUE == "from the conftest"
    assert str(os.getpid()) == per_process.VALUE
    assert copies_variables.ALL["MASTER_PORT"] == os.environ["MASTER_PORT"]
    assert starts_thread.THREAD in threading.enumerate() and starts_thread.THREAD.is_alive()
    assert os.environ["SET_BY_LIBRARY"] == "yes"
    assert sets_variable.__name__ in sys.modules
    assert os.getpid() == own_module.PID == starts_cuda.PID
    assert uses_own_module.own_module is own_module
    assert shadowed.WHOSE == "the project's"
    assert uses_stub.optional is sys.modules["optional"]
    with pytest.raises(AssertionError, match="assert 1 == 2"):
        rewritten.same(1, 2)


def test_first_gang(world):
    expectations(world)


def test_imports_in_its_call():
    with pytest.warns(UserWarning, match="old"):
        import lazy
    import switched

    assert lazy.NAME == "lazy" and switched.MODE is None


@pytest.mark.parametrize("number", range(3))
def test_fails(number):
    import lazy

    assert lazy.NAME == "lazy"
    raise KeyError(number)


def test_later_gang(world):
    expectations(world)


@pytest.mark.distributed(phases=[3, 3])
def test_a_job_that_starts_again_imports_again(world):
    (world.tmp_path / tracker.RUN).touch(exist_ok=False)


@pytest.mark.distributed(fresh=True)
def test_a_library_is_not_there_until_it_is_imported():
    assert importlib.util.find_spec("lazy").origin.endswith("__init__.py")
    assert "lazy" not in sys.modules
    with pytest.warns(UserWarning, match="old"):
        import lazy
    assert lazy.__spec__.origin == lazy.__file__


@pytest.mark.distributed(fresh=True)
def test_a_variable_that_a_test_sets_before_the_import(monkeypatch):
    monkeypatch.setenv("SWITCH", "on")
    import switched

    assert switched.MODE == "on"
