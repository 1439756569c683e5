"""The one way to launch a kernel. Each argument is checked against the signature in the .cu file.

Types are checked once for each combination that a kernel is given, and a tensor's place and layout
at every launch. Lengths are not: as on the CPU, the caller answers for every index that a kernel
will use.
"""

import numbers
import operator
from typing import Any

import numpy as np

from graphmill.kernels.cuda.driver import Driver
from graphmill.kernels.cuda.pinning import HostWord, Pinned
from graphmill.kernels.cuda.source import NUMBERS, CudaSource, Parameter, dtype_name

WARP = 32
_MOST_BLOCKS = 2**31 - 1
_NULL = np.uint64(0)
# torch computes little on unsigned types, so signed tensors may hold their bits.
_ELEMENTS = {short: {long, long.removeprefix("u")} for short, long in NUMBERS.items()}
_ELEMENTS["u8"] = {"uint8", "bool"}
_SCALARS = {short: np.dtype(long).type for short, long in NUMBERS.items()}


class Kernel:
    def __init__(
        self, driver: Driver, name: str, parameters: tuple[Parameter, ...], code: Any
    ) -> None:
        self._driver, self._name, self._parameters, self._code = driver, name, parameters, code
        self._scalars = [None if p.is_pointer else _SCALARS[p.type] for p in parameters]
        # For each parameter, the classes and dtypes that have passed its check.
        self._passed: list[set[tuple[type, Any]]] = [set() for _ in parameters]
        self._occupancy: dict[int, int] = {}

    def resident_warps(self, block: int) -> int:
        """How many warps of this kernel the GPU runs at once, as its registers allow."""
        if block not in self._occupancy:
            self._occupancy[block] = self._driver.blocks_per_multiprocessor(self._code, block)
        return self._occupancy[block] * self._driver.description.multiprocessors * block // WARP

    def __call__(self, *arguments: Any, threads: int, block: int = 256) -> None:
        """Queues the kernel on at least `threads` threads, in whole blocks; on none if that is 0.

        A pointer takes a contiguous tensor on this GPU, None, or, if const, `Pinned` memory.
        """
        if len(arguments) != len(self._parameters):
            names = ", ".join(parameter.name for parameter in self._parameters)
            raise TypeError(f"{self._name} takes ({names}), but got {len(arguments)} arguments.")
        blocks = -(-operator.index(threads) // block)
        if block % WARP or not 0 < block <= 1024 or not 0 <= blocks <= _MOST_BLOCKS:
            raise ValueError(f"{self._name} cannot run as {threads} threads in blocks of {block}.")
        values, tensors, holds = [], [], self._driver.holds
        for given, parameter, scalar, passed in zip(
            arguments, self._parameters, self._scalars, self._passed, strict=True
        ):
            if (kind := (type(given), getattr(given, "dtype", None))) not in passed:
                self._check_type(parameter, given)
                passed.add(kind)
            if scalar:
                try:  # NumPy would wrap its own integers round, but refuses Python's
                    value = scalar(int(given) if parameter.type[0] in "iu" else given)
                except OverflowError:
                    fault = f"is {given}, which {parameter.type} cannot hold"
                    raise self._refusal(parameter, fault) from None
            elif given is None:
                value = _NULL
            else:
                if kind[0] in (Pinned, HostWord):
                    given.region.readers.add(self._driver)
                elif not holds(given):
                    raise self._refusal(parameter, "is not on this GPU")
                elif not given.is_contiguous():
                    raise self._refusal(parameter, "is not contiguous")
                else:
                    tensors.append(given)
                value = np.uint64(given.data_ptr())
            values.append(value)
        if blocks:
            self._driver.launch(self._code, blocks, block, values, tensors)

    def _check_type(self, parameter: Parameter, given: Any) -> None:
        kind = parameter.type
        if not parameter.is_pointer:
            wanted = {"b": (bool, np.bool_), "f": numbers.Real}.get(kind[0], numbers.Integral)
            if not isinstance(given, wanted):  # type: ignore[arg-type]
                raise self._refusal(parameter, f"must be {kind}, not {type(given).__name__}")
        elif given is not None:
            if not hasattr(given, "data_ptr"):
                raise self._refusal(parameter, f"must be a tensor, not {type(given).__name__}")
            if isinstance(given, Pinned) and not parameter.is_const:
                raise self._refusal(parameter, "is written, but pinned memory is read-only")
            if kind != "void" and (name := dtype_name(given.dtype)) not in _ELEMENTS[kind]:
                raise self._refusal(parameter, f"must hold {kind}, not {name}")

    def _refusal(self, parameter: Parameter, fault: str) -> TypeError:
        return TypeError(f"{self._name}: `{parameter.name}` {fault}.")


class Kernels:
    """The kernels of one file, compiled for one set of constants, as attributes."""

    def __init__(self, driver: Driver, source: CudaSource) -> None:
        for name, code in driver.load(source).items():
            setattr(self, name, Kernel(driver, name, source.kernels[name], code))
        self._file = source.name

    def __getattr__(self, name: str) -> Kernel:
        raise AttributeError(f"{vars(self).get('_file')} has no kernel called {name}.")
