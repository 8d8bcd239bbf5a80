"""Each script of examples/resume, as `disttest run` would run it."""

import runpy
import sys
from pathlib import Path

import pytest

import disttest

EXAMPLES = sorted((Path(disttest.__file__).parent.parent / "examples" / "resume").glob("*.py"))


@pytest.mark.parametrize("script", EXAMPLES, ids=lambda path: path.stem)
@pytest.mark.distributed(init=False, resume=True)
def test_example(world, monkeypatch, script):
    monkeypatch.setenv("TORCHELASTIC_RUN_ID", "1")
    monkeypatch.setattr(sys, "argv", [str(script), str(world.tmp_path)])
    runpy.run_path(str(script), run_name="__main__")
