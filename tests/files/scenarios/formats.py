"""Files that native code opens. `test_bug_*` must fail, and `test_ordered_*` pass."""

import warnings

import pytest
import torch
import torch.distributed as dist

from tests.files.scenarios.races import in_turn  # noqa: F401


def exported():
    program = torch.export.export(torch.nn.Identity(), (torch.ones(1),))
    return lambda path: torch.export.save(program, f=path), torch.export.load


def traced(convert=lambda module: torch.jit.trace(module, torch.ones(1))):
    if not hasattr(torch.jit, "trace"):
        pytest.skip("this torch has no TorchScript")
    warnings.filterwarnings("ignore", ".*torch.jit")
    module = convert(torch.nn.Identity())
    return lambda path: torch.jit.save(module, path), torch.jit.load


def scripted():
    return traced(lambda module: torch.jit.script(module))


def parquet():
    module = pytest.importorskip("pyarrow.parquet")
    table = pytest.importorskip("pyarrow").table({"loss": [1.0]})
    return lambda path: module.write_table(table, path), module.read_table


def pandas():
    module = pytest.importorskip("pandas")
    pytest.importorskip("pyarrow")
    return module.DataFrame({"loss": [1.0]}).to_parquet, module.read_parquet


def hdf5():
    module = pytest.importorskip("h5py")

    def save(path):
        with module.File(path, mode="w") as file:
            file["loss"] = [1.0]

    return save, lambda path: module.File(path).close()


@pytest.fixture(params=[exported, traced, scripted, parquet, pandas, hdf5])
def functions(request):
    return request.param()


def test_bug_read_too_soon(world, functions, in_turn):  # noqa: F811
    with in_turn():
        functions[world.rank](world.tmp_path / "data.pt2")


def test_bug_all_write(world, functions, in_turn):  # noqa: F811
    with in_turn():
        functions[0](str(world.tmp_path / "data.pt2"))


def test_ordered_own_files_and_a_barrier(world, functions):
    save, load = functions
    save(world.tmp_path / f"{world.rank}.pt2")
    dist.barrier()
    for rank in range(world.size):
        load(world.tmp_path / f"{rank}.pt2")


def test_bug_folder_read_too_soon(world, in_turn):  # noqa: F811
    save, load = pandas()
    with in_turn():
        load(world.tmp_path) if world.rank else save(world.tmp_path / "data.pt2")


def test_ordered_partitions_of_one_folder(world):
    _, load = pandas()
    frame = pytest.importorskip("pandas").DataFrame({"loss": [1.0], "part": [0]})
    frame.to_parquet(world.tmp_path / "table", partition_cols=["part"])
    dist.barrier()
    assert len(load(world.tmp_path / "table")) == world.size


def test_bug_closed_after_the_barrier(world, in_turn):  # noqa: F811
    module, path = pytest.importorskip("h5py"), world.tmp_path / "data.pt2"
    file = module.File(path, "w") if world.rank == 0 else None
    dist.barrier()
    with in_turn():
        (module.File(path, "r") if world.rank else file).close()


def test_ordered_hdf5_in_memory_and_in_turns(world):
    module, path = pytest.importorskip("h5py"), world.tmp_path / "data.pt2"
    module.File(path, "w", driver="core", backing_store=False).close()
    for rank in range(world.size):
        if rank == world.rank:
            with module.File(path, "a") as file:
                file[str(rank)] = [rank]
        dist.barrier()
