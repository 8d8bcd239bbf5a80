"""`disttest run SCRIPT` stands in for torchrun."""

import gzip

import pytest

from tests.support.runs import run_disttest

SCRIPT = """
import gzip, logging, os, sys, warnings
import torch, torch.distributed as dist
import beside

if __name__ == "__main__":
    logging.basicConfig(level=logging.INFO)
    if sys.argv[1] != "alone":
        dist.init_process_group("nccl" if sys.argv[1] == "nccl" else "gloo")
        side = dist.new_group(backend="gloo")
        print("backends", dist.get_backend(), dist.get_backend(side))
    print("arguments", sys.argv[1:])
    print("node", os.environ["GROUP_RANK"], dist.is_torchelastic_launched())
    logging.info("logged")
    warnings.warn("warned")
    if sys.argv[1] == "early" and dist.get_rank() == 1:
        sys.exit()
    if sys.argv[1] == "fails" and dist.get_rank() == 1:
        sys.exit(3)
    if dist.is_initialized():
        dist.all_reduce(torch.ones(1))
    if len(sys.argv) > 2:
        assert os.path.isdir(sys.argv[2].removeprefix("--out="))
    unclosed = gzip.open(f"unclosed-{os.environ['RANK']}", "wt")
    unclosed.write("kept")
    sys.exit(0)
"""


@pytest.fixture
def run(tmp_path):
    """The project's settings for its tests would fail any run that read them."""
    (folder := tmp_path / "my code").mkdir()
    (folder / "train.py").write_text(SCRIPT)
    (folder / "beside.py").touch()
    (folder / "conftest.py").write_text("raise SystemExit(5)")
    (tmp_path / "pytest.ini").write_text("[pytest]\naddopts = -x --nothing\nfilterwarnings = error")

    def run(*args, cwd=tmp_path):
        return run_disttest("run", *args, cwd=cwd, env={"XML_OUTPUT_FILE": tmp_path / "junit.xml"})

    return run


def test_it_runs_as_main_with_its_arguments_and_the_backend_that_was_given(run, tmp_path):
    (tmp_path / "my code" / "__init__.py").write_text("raise SystemExit(6)")
    options = ["--backend", "nccl_sim", "--simulate-nodes=2"]
    done = run(*options, "my code/train.py", "--", "nccl", "--out={tmp_path}", "--watch", "-h")
    assert done.outcomes == {"__main__[nccl_sim-w2-n2]": "passed"}, done.output
    assert "[rank 1] backends nccl_sim gloo\n" in done.output
    assert "'--watch', '-h']" in done.output and "arguments ['nccl', '--out=/" in done.output
    for printed in ("node 1 True", "INFO:root:logged", "UserWarning: warned"):
        assert printed in done.output
    assert gzip.decompress((tmp_path / "unclosed-1").read_bytes()) == b"kept"
    assert not list(tmp_path.glob("**/.pytest_cache"))


def test_a_module_runs_on_each_combination(run, tmp_path):
    options = ["--backend=gloo,dry_run", "--world-size=3"]
    done = run(*options, "-m", "train", "early", cwd=tmp_path / "my code")
    assert done.code == 1
    for backend in ("gloo", "dry_run"):
        case = done[f"__main__[{backend}-w3]"]
        assert case.first_line.startswith("rank 1: Deadlock: finished, with ranks 0, 2 waiting")
        assert "train.py:21" in case.first_line
        assert f"Rerun: disttest run --backend={backend} --world-size=3 -m train early" in case.text


def test_another_exit_code_fails(run):
    case = run("my code/train.py", "fails")["__main__"]
    assert case.first_line == "rank 1: SystemExit at my code/train.py:19: 3"


def test_a_script_that_joins_no_group_is_not_a_pass(run):
    case = run("my code/train.py", "alone")["__main__"]
    assert "NotChecked" in case.first_line and "never joined a process group" in case.first_line


def test_run_must_come_first(tmp_path):
    xml = {"XML_OUTPUT_FILE": tmp_path / "junit.xml"}
    done = run_disttest("--world-size=2", "run", "train.py", cwd=tmp_path, env=xml)
    assert done.code == 4 and "`run` must come first" in done.output
