import importlib.metadata
import sys

import pytest
import torch

from graphmill.kernels.cuda import compiler, source


@pytest.fixture(autouse=True)
def one_kernel_file(monkeypatch):
    monkeypatch.setattr(source, "files", lambda: [source.FOLDER / "gather.cu"])


def checks(cli, status=0):
    report = cli("doctor", "--json", status=status).json
    found = {check["name"]: check for check in report["checks"]}
    assert report["ok"] == all(check["status"] != "failed" for check in found.values())
    assert all(check["remedy"] for check in found.values() if check["status"] != "ok")
    return found


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
def test_without_a_gpu_kernels_still_compile(cli):
    pytest.importorskip("cuda.core")
    found = checks(cli)
    assert {name for name in found if found[name]["status"] != "ok"} == {"GPU"}
    assert "compiles all for sm_90" in found["CUDA kernels"]["detail"]
    assert "missing  GPU" in cli("doctor").out


def test_a_gpu_is_tried(gpu, cli):
    found = checks(cli)["cuda:0"]
    assert found["status"] == "ok"
    assert gpu.description.name in found["detail"]


def test_a_failure_to_pin_is_named(shim, cli):
    shim.pinning_fails = True
    found = checks(cli, status=1)["cuda:1"]
    assert (found["status"], found["detail"][:7]) == ("failed", "Pinning")
    assert "ulimit -l" in found["remedy"]


def test_the_base_install_is_healthy_and_told_what_it_lacks(cli, monkeypatch):
    def absent(package):
        raise importlib.metadata.PackageNotFoundError(package)

    compiler.nvrtc.cache_clear()
    monkeypatch.setattr(importlib.metadata, "version", absent)
    for module in ("torch", "cuda.core"):
        monkeypatch.setitem(sys.modules, module, None)
    found = checks(cli)
    assert all(check["status"] != "failed" for check in found.values())
    for name, extra in {"extra pyg": "pyg", "GPU": "cuda", "CUDA kernels": "cuda"}.items():
        assert f'pip install ".[{extra}]"' in found[name]["remedy"]


def test_an_unwritable_cache_is_reported(cli, monkeypatch, tmp_path):
    (tmp_path / "file").touch()
    monkeypatch.setenv("GRAPHMILL_CACHE_DIR", str(tmp_path / "file" / "cache"))
    assert "GRAPHMILL_CACHE_DIR" in checks(cli, status=1)["kernel cache"]["remedy"]


def test_a_kernel_that_does_not_compile_is_reported(cli, monkeypatch, tmp_path):
    pytest.importorskip("cuda.core")
    (tmp_path / "broken.cu").write_text("not C++")
    monkeypatch.setattr(source, "files", lambda: [tmp_path / "broken.cu"])
    assert checks(cli, status=1)["CUDA kernels"]["status"] == "failed"
