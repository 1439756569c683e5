import importlib

import pytest
import torch

from benchmarks import gpu
from graphmill.kernels.cuda.device import get_device


@pytest.mark.parametrize("job", gpu.jobs())
def test_each_gpu_benchmark_runs_and_verifies_at_a_small_size(shim, job):
    module = importlib.import_module(f"benchmarks.gpu_{job}")
    figures = list(module.benchmarks(get_device(), True))
    assert figures
    assert all(figure.work > 0 and f"{figure.unit}/s" in str(figure) for figure in figures)


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
def test_without_a_gpu_the_benchmarks_show_as_skipped(capsys):
    assert gpu.main(["sampling"]) == 0
    assert "sampling: skipped" in capsys.readouterr().out
