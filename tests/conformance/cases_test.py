"""The conformance cases, run as a user runs them."""

from tests.support.doc_examples import write_examples
from tests.support.runs import run_disttest

# Users' filters and dashboards rely on these names.
GPU = """
    broadcast_cuda reduce_sum_cuda all_reduce_sum_cuda all_gather_cuda
    barrier_cuda barrier_group_cuda barrier_full_group_cuda
    broadcast_multigpu all_reduce_multigpu reduce_multigpu all_gather_multigpu
    DistributedDataParallel DistributedDataParallel_SyncBatchNorm
"""
CPU = """
    get_rank get_backend Backend_enum_class destroy_group get_rank_size_group
    destroy_full_group get_rank_size_full_group
    barrier_timeout_global barrier_timeout_group barrier_timeout_full_group
    send_recv send_recv_any_source send_recv_with_tag isend irecv
    broadcast broadcast_group broadcast_full_group
    reduce_sum reduce_group_sum reduce_full_group_sum
    reduce_product reduce_group_product reduce_full_group_product
    reduce_min reduce_group_min reduce_full_group_min
    reduce_max reduce_group_max reduce_full_group_max
    all_reduce_sum all_reduce_group_sum all_reduce_full_group_sum
    all_reduce_product all_reduce_group_product all_reduce_full_group_product
    all_reduce_min all_reduce_group_min all_reduce_full_group_min
    all_reduce_max all_reduce_group_max all_reduce_full_group_max
    scatter scatter_group scatter_full_group
    gather gather_group gather_full_group
    all_gather all_gather_group all_gather_full_group
    barrier barrier_group barrier_full_group
    DistributedDataParallelCPU
"""
GPU_CASES = {f"test_{name}" for name in GPU.split()}
CPU_CASES = {f"test_{name}" for name in CPU.split()}


def names(run, outcome):
    return {name.partition("[")[0] for name, case in run.cases.items() if case.outcome == outcome}


def test_68_cases_of_which_55_pass_on_gloo_with_three_ranks(tmp_path):
    (tmp_path / "all_test.py").write_text(
        "from disttest.conformance import *\nfrom disttest.conformance import TestDistBackend\n"
    )
    run = run_disttest("--world-size=3", tmp_path, env={"PYTHONHASHSEED": ""})
    assert run.code == 0, run.output
    assert (len(run.cases), len(CPU_CASES), len(GPU_CASES)) == (68, 55, 13)
    assert names(run, "passed") == CPU_CASES
    assert names(run, "skipped") == GPU_CASES
    assert all("needs GPU tensors" in run[name].message for name in GPU_CASES)


def test_the_custom_backend_of_the_manual_runs_the_cases(tmp_path):
    write_examples("library.md", tmp_path)
    run = run_disttest("--backend=my_backend", tmp_path / "backend_test.py")
    assert run.code == 0, run.output
    subgroup = {n for n in CPU_CASES if "_group" in n and "_full_" not in n}
    subgroup -= {"test_destroy_group", "test_get_rank_size_group"}
    gloo_only = {name for name in CPU_CASES if "timeout" in name}
    assert names(run, "passed") == CPU_CASES - subgroup - gloo_only
    assert all("3 or more ranks" in run[name].message for name in subgroup - gloo_only)
    assert all("only gloo" in run[name].message for name in gloo_only)
