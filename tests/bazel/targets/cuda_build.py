import importlib.metadata
import re
from pathlib import Path

import torch


def test_the_only_torch_is_the_cuda_build():
    assert torch.version.cuda and torch.distributed.is_nccl_available()
    assert len(list(importlib.metadata.distributions(name="torch"))) == 1


def test_nvidia_s_libraries_come_from_the_lock():
    pattern = r"/\S*/lib(?:cublas|cudart|cudnn|cufft|cusparse|nccl|nvJitLink|nvshmem)\S*"
    loaded = set(re.findall(pattern, Path("/proc/self/maps").read_text()))
    assert any("libnccl" in path for path in loaded)
    assert [path for path in loaded if "locked_torch_cuda" not in path] == []
