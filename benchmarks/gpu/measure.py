"""The process of one measurement.

Its module has a generator `results(gpu, small)`, which verifies outputs and yields what it finds.
Each result is written at once, so a later fault or time limit loses none.
"""

import contextlib
import importlib
import json
import sys
from pathlib import Path

from benchmarks.gpu.figures import NO_GPU
from graphmill.base.errors import InputError, MissingExtraError
from graphmill.kernels.cuda.device import get_device


def measure(name: str, file: Path, rehearse: bool) -> int:
    module, gpu = importlib.import_module(f"benchmarks.gpu.{name}"), None
    with contextlib.ExitStack() as stack:
        if getattr(module, "OPENS_GPU", True):
            if rehearse:
                stack.enter_context(importlib.import_module("tests.shim.host").installed())
            try:
                gpu = get_device("cuda:0")
            except (InputError, MissingExtraError) as error:
                print(error)
                return NO_GPU
        out, wrong = stack.enter_context(file.open("w")), False
        for result in module.results(gpu, rehearse):
            print(result)
            fields = vars(result) | {"text": str(result), "is_headline": result.is_headline}
            print(json.dumps(fields, default=lambda number: number.item()), file=out, flush=True)
            wrong = wrong or not result.holds
    return int(wrong)


if __name__ == "__main__":
    sys.exit(measure(sys.argv[1], Path(sys.argv[2]), "--rehearse" in sys.argv[3:]))
