"""One test for each job in the file that JOBS names."""

import json
import os
from pathlib import Path

import parallel_training
import pytest

JOBS = [
    pytest.param(job, id=f"job{number}", marks=pytest.mark.distributed(world_size=size))
    for number, (size, job) in enumerate(json.loads(Path(os.environ["JOBS"]).read_text("utf-8")))
]


@pytest.mark.parametrize("job", JOBS)
def test_train(world, job):
    parallel_training.train(world, parallel_training.Job(**job))
