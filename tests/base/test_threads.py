import contextlib
import gc
import multiprocessing
import signal
import subprocess
import sys
import threading
import time
import weakref

import pytest

from graphmill.base.threads import ScratchPool, ordered_map, parallel_map


@pytest.mark.parametrize("run", [parallel_map, ordered_map])
@pytest.mark.parametrize("threads", [1, 2, 7])
def test_results_keep_their_order_and_the_thread_limit(run, threads):
    running, most = [], []

    def square(number):
        running.append(1)
        most.append(len(running))
        time.sleep(0.002 * (number % 3))
        running.pop()
        return number**2

    assert list(run(square, range(40), threads)) == [number**2 for number in range(40)]
    assert max(most) <= threads


@pytest.mark.parametrize("run", [parallel_map, ordered_map])
def test_tasks_really_run_together(run):
    barrier = threading.Barrier(7)
    assert sorted(run(lambda _: barrier.wait(300), range(7), 7)) == list(range(7))


@pytest.mark.parametrize("run", [parallel_map, ordered_map])
def test_a_workers_exception_reaches_the_caller_and_ends_the_work(run):
    started = []

    def fail_off_the_main_thread(number):
        started.append(number)
        if threading.current_thread() is not threading.main_thread():
            raise KeyError(number)
        time.sleep(0.01)

    with pytest.raises(KeyError):
        list(run(fail_off_the_main_thread, range(10_000), 3))
    assert len(started) < 5000


@pytest.mark.parametrize("run", [parallel_map, ordered_map])
def test_ctrl_c_waits_only_for_the_tasks_under_way(run):
    started = []

    def task(number):
        started.append(number)
        if number == 5:
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        time.sleep(0.01)

    with pytest.raises(KeyboardInterrupt):
        list(run(task, range(10_000), 3))
    assert len(started) < 100


def test_calls_may_nest():
    assert parallel_map(lambda n: sum(parallel_map(abs, range(n), 4)), range(5), 4) == [
        0,
        0,
        1,
        3,
        6,
    ]


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_gets_a_working_pool():
    parallel_map(time.sleep, [0.01] * 4, 4)
    child = multiprocessing.get_context("fork").Process(
        target=test_tasks_really_run_together, args=(ordered_map,)
    )
    child.start()
    child.join()
    assert child.exitcode == 0


@pytest.mark.parametrize("on_main_thread", [False, True])
def test_a_failure_keeps_no_memory_of_the_caller(on_main_thread):
    barrier, kept = threading.Barrier(2), []

    def task(_):
        barrier.wait(300)
        if (threading.current_thread() is threading.main_thread()) == on_main_thread:
            raise MemoryError

    def attempt():
        large = set()
        kept.append(weakref.ref(large))
        parallel_map(task, range(2), 2)

    gc.disable()
    try:
        with contextlib.suppress(MemoryError):
            attempt()
        assert kept[0]() is None
    finally:
        gc.enable()


def test_threads_are_used_again():
    def workers():
        return set(parallel_map(lambda _: time.sleep(0.001) or threading.get_ident(), range(3), 3))

    before = threading.active_count()
    assert len(set.union(*(workers() for _ in range(100)))) > 1
    assert threading.active_count() < before + 20


def test_the_interpreter_ends_only_after_a_task_under_way():
    script = """
import threading, time
from graphmill.base.threads import ordered_map
begun = threading.Event()
def task(number):
    if number:
        begun.set()
        time.sleep(0.3)
        print("ended")
next(results := ordered_map(task, range(2), 2))
begun.wait()
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "ended\n"


def test_scratch_is_reused_unless_its_task_failed():
    pool = ScratchPool(list)
    with pool.borrow() as first, pool.borrow() as second:
        assert first is not second
    with pytest.raises(ZeroDivisionError), pool.borrow() as again:
        again.append(1 / 0)
    assert again is first
    with pool.borrow() as last:
        assert last is second


# No stack of this size fits under the cap, and all else does.
FEW_THREADS = """
import resource, sys, threading
from graphmill.base.threads import ordered_map, parallel_map
from graphmill.cli.app import main

def allow_no_more_threads():
    threading.stack_size(64 << 30)
    resource.setrlimit(resource.RLIMIT_AS, (32 << 30, 32 << 30))
"""


def with_few_threads(script, *words):
    if sys.platform != "linux":
        pytest.skip("caps the address space")
    command = [sys.executable, "-c", FEW_THREADS + script, *words]
    return subprocess.run(command, capture_output=True, text=True)


def test_a_command_that_can_start_no_thread_is_out_of_memory(tmp_path):
    log = tmp_path / "clicks.csv"
    log.write_text("clicked,user\n" + "1,ann\n0,bob\n" * 50)
    words = ["ctr", log, "--label", "clicked", "-o", tmp_path / "model", "-q"]
    done = with_few_threads("allow_no_more_threads(); main()", *words)
    assert (done.returncode, done.stderr.count("\n")) == (1, 1), done.stderr
    assert done.stderr.startswith("Error: Out of memory. A thread cannot start.")


def test_the_threads_that_did_start_do_all_the_work():
    script = """
def items():
    yield 0
    allow_no_more_threads()
    yield from range(1, 5)
    all_given.set()
all_given = threading.Event()
print(list(ordered_map(lambda n: all_given.wait() * n, items(), 8)))
print(parallel_map(abs, range(5), 8))
"""
    done = with_few_threads(script)
    assert done.stdout == "[0, 1, 2, 3, 4]\n" * 2, done.stderr
