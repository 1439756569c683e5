"""The one way to launch a kernel. Each argument is checked against the signature in the .cu file.

Lengths are not: as on the CPU, the caller answers for every index that a kernel will use.
"""

import numbers
import operator
from typing import Any

import numpy as np

from graphmill.kernels.cuda.driver import Driver
from graphmill.kernels.cuda.pinning import Pinned
from graphmill.kernels.cuda.source import NUMBERS, CudaSource, Parameter, dtype_name

_MOST_BLOCKS = 2**31 - 1
# torch computes little on unsigned types, so signed tensors may hold their bits.
_ELEMENTS = {short: {long, long.removeprefix("u")} for short, long in NUMBERS.items()}
_ELEMENTS["u8"] = {"uint8", "bool"}
_SCALARS = {short: np.dtype(long).type for short, long in NUMBERS.items()}


class Kernel:
    def __init__(
        self, driver: Driver, name: str, parameters: tuple[Parameter, ...], code: Any
    ) -> None:
        self._driver, self._name, self._parameters, self._code = driver, name, parameters, code

    def __call__(self, *arguments: Any, threads: int, block: int = 256) -> None:
        """Queues the kernel on at least `threads` threads, in whole blocks; on none if that is 0.

        A pointer takes a contiguous tensor on this GPU, None, or, if const, `Pinned` memory.
        """
        if len(arguments) != len(self._parameters):
            names = ", ".join(parameter.name for parameter in self._parameters)
            raise TypeError(f"{self._name} takes ({names}), but got {len(arguments)} arguments.")
        blocks = -(-operator.index(threads) // block)
        if block % 32 or not 0 < block <= 1024 or not 0 <= blocks <= _MOST_BLOCKS:
            raise ValueError(f"{self._name} cannot run as {threads} threads in blocks of {block}.")
        values, tensors = [], []
        for parameter, given in zip(self._parameters, arguments, strict=True):
            if not parameter.is_pointer:
                values.append(self._scalar(parameter, given))
                continue
            values.append(np.uint64(0 if given is None else self._address(parameter, given)))
            if isinstance(given, Pinned):
                given.region.readers.add(self._driver)
            elif given is not None:
                tensors.append(given)
        if blocks:
            self._driver.launch(self._code, blocks, block, values, tensors)

    def _address(self, parameter: Parameter, given: Any) -> int:
        if isinstance(given, Pinned):
            if not parameter.is_const:
                raise self._refusal(parameter, "is written, but pinned memory is read-only")
        elif not hasattr(given, "data_ptr"):
            raise self._refusal(parameter, f"must be a tensor, not {type(given).__name__}")
        elif not self._driver.holds(given):
            raise self._refusal(parameter, "is not on this GPU")
        elif not given.is_contiguous():
            raise self._refusal(parameter, "is not contiguous")
        kind = parameter.type
        if kind != "void" and (name := dtype_name(given.dtype)) not in _ELEMENTS[kind]:
            raise self._refusal(parameter, f"must hold {kind}, not {name}")
        return given.data_ptr()

    def _scalar(self, parameter: Parameter, given: Any) -> Any:
        kind = parameter.type
        wanted = {"b": (bool, np.bool_), "f": numbers.Real}.get(kind[0], numbers.Integral)
        if not isinstance(given, wanted):  # type: ignore[arg-type]
            raise self._refusal(parameter, f"must be {kind}, not {type(given).__name__}")
        try:
            return _SCALARS[kind](int(given) if kind[0] in "iu" else given)
        except OverflowError:
            raise self._refusal(parameter, f"is {given}, which {kind} cannot hold") from None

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
