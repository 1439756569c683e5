"""Real processes for the distributed tests, started once and shared: importing torch is slow.

`ranks(3, function, *arguments)` calls `function(group, *arguments)` on 3 ranks and gives their
results. The function must lie at the top of a test module. Ranks talk over loopback.
"""

import contextlib
import importlib.util
import inspect
import multiprocessing
import os
import pickle
import sys
import traceback
import warnings
from datetime import timedelta

import pytest

MOST = 4
PATIENCE = 500


def _serve(rank, meeting, connection):
    os.environ.update(GLOO_SOCKET_IFNAME="lo0" if sys.platform == "darwin" else "lo")
    os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")
    import torch.distributed as dist

    import graphmill as gm

    timeout = timedelta(seconds=PATIENCE)
    dist.init_process_group("gloo", f"file://{meeting}", timeout, MOST, rank)
    groups = {size: dist.new_group(range(size), timeout) for size in range(1, MOST + 1)}
    warnings.simplefilter("error", gm.GraphmillWarning)
    modules = {}
    with contextlib.suppress(EOFError):
        while True:
            size, path, name, arguments = pickle.loads(connection.recv_bytes())
            try:
                if path not in modules:
                    spec = importlib.util.spec_from_file_location(f"on_rank_{len(modules)}", path)
                    modules[path] = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
                    spec.loader.exec_module(modules[path])
                group = gm.Group(groups[size], timeout=PATIENCE)
                answer = pickle.dumps((getattr(modules[path], name)(group, *arguments), None))
            except BaseException:
                answer = pickle.dumps((None, f"rank {rank}: {traceback.format_exc()}"))
            connection.send_bytes(answer)


class Ranks:
    def __init__(self, folders):
        self._folders, self._processes, self._connections = folders, [], []

    def __call__(self, size, function, *arguments):
        if not self._processes:
            self._start()
        waiting, results = self._connections[:size], {}
        call = pickle.dumps((size, inspect.getfile(function), function.__name__, arguments))
        try:
            for connection in waiting:
                connection.send_bytes(call)
            while len(results) < size:
                ready = multiprocessing.connection.wait(waiting, PATIENCE)
                assert ready, "the ranks hang"
                results[ready[0]], failure = pickle.loads(ready[0].recv_bytes())
                if failure:
                    pytest.fail(failure, pytrace=False)
        except BaseException:
            self.stop()  # the others may be in mid-exchange
            raise
        return [results[connection] for connection in waiting]

    def _start(self):
        context, meeting = (
            multiprocessing.get_context("spawn"),
            self._folders.mktemp("ranks") / "meeting",
        )
        for rank in range(MOST):
            ours, theirs = context.Pipe()
            self._connections.append(ours)
            self._processes.append(context.Process(target=_serve, args=(rank, meeting, theirs)))
            self._processes[-1].start()
            theirs.close()

    def stop(self):
        for process in self._processes:
            process.kill()
            process.join()
        self._processes, self._connections = [], []


@pytest.fixture(scope="session")
def ranks(tmp_path_factory):
    pytest.importorskip("torch")
    pool = Ranks(tmp_path_factory)
    yield pool
    pool.stop()
