"""NVRTC itself, which needs no GPU."""

import ctypes
from pathlib import Path

import numpy as np
import pytest

from graphmill.embedding.cuda import rows_held
from graphmill.kernels.cuda import compiler, source

pytest.importorskip("cuda.core")
PROBES = Path(__file__).with_name("probes.cu")


@pytest.mark.parametrize("target", ["sm_80", "sm_90"])
@pytest.mark.parametrize("path", [*source.files(), PROBES], ids=lambda path: path.name)
def test_every_kernel_compiles_without_a_warning(path, target):
    for constants in source.examples(path):
        text = source.read(path, constants)
        code, warnings = compiler.compile_source(text, target)
        assert not warnings
        assert text.kernels
        for name in text.kernels:
            assert f".text.{name}\0".encode() in code


def warnings_of(file, target, **constants):
    written = {name: source.spelled(value) for name, value in constants.items()}
    return compiler.compile_source(source.read(source.FOLDER / file, written), target)[1]


@pytest.mark.parametrize("target", ["sm_80", "sm_90"])
@pytest.mark.parametrize("width", [256, 384, 512, 768, 1024])
def test_the_trainers_keep_their_rows_in_registers(width, target):
    group = rows_held(width, targets=100)
    assert not warnings_of("skip_gram.cu", target, NODE="i32", WIDTH=width, GROUP=group)
    assert not warnings_of("factorize.cu", target, ITEM="i32", WIDTH=width, ADAPTIVE=True)


def test_a_spill_is_a_warning():
    assert "spill" in warnings_of("skip_gram.cu", "sm_90", NODE="i32", WIDTH=1024, GROUP=3)


def test_code_is_cached_and_a_damaged_file_is_replaced(tmp_path, monkeypatch):
    monkeypatch.setenv("GRAPHMILL_CACHE_DIR", str(tmp_path))
    text = source.read(PROBES, source.examples(PROBES)[0])
    code = compiler.cached_code(text, "sm_90")
    (file,) = (tmp_path / "cuda").iterdir()
    file.write_bytes(file.read_bytes()[:-1])
    assert compiler.cached_code(text, "sm_90") == code
    monkeypatch.setattr(compiler, "compile_source", None)
    assert compiler.cached_code(text, "sm_90") == code


def test_a_gpu_newer_than_nvrtc_gets_ptx():
    assert compiler.target_for(90) == "sm_90"
    assert compiler.target_for(61) is None
    assert compiler.target_for(990) == f"compute_{compiler.nvrtc()[1][-1]}"


def test_cuda_core_packs_numpy_scalars_at_their_own_width():
    core = compiler.core()
    handler = f"{core.launch.__module__.rpartition('.')[0]}._kernel_arg_handler"
    values = [np.dtype(name).type(1) for name in source.NUMBERS.values()]
    values += [np.uint64(2**64 - 1), np.int32(-5), np.float32(0.1)]
    held = pytest.importorskip(handler).ParamHolder(values)
    addresses = (ctypes.c_void_p * len(values)).from_address(held.ptr)
    for value, address in zip(values, addresses, strict=True):
        assert ctypes.string_at(address, value.nbytes) == value.tobytes()
