import multiprocessing
import signal
import threading
import time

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


def test_scratch_is_reused_unless_its_task_failed():
    pool = ScratchPool(list)
    with pool.borrow() as first, pool.borrow() as second:
        assert first is not second
    with pytest.raises(ZeroDivisionError), pool.borrow() as again:
        again.append(1 / 0)
    assert again is first
    with pool.borrow() as last:
        assert last is second
