"""Run jobs on this machine's cores or GPUs."""

import gc
import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed
from concurrent.futures.process import BrokenProcessPool
from multiprocessing.connection import Connection
from multiprocessing.queues import SimpleQueue
from typing import Any

import joblib
import torch
from joblib.externals.loky.backend import get_context

from lipreg.checks import whole_number
from lipreg.data.memory import total_memory
from lipreg.study.folder import Record
from lipreg.study.recipe import Recipe, runs_per_gpu
from lipreg.study.training import Job, Outcomes, failure, train

WORKER_BYTES, BYTES_PER_VALUE = 2**30, 16
MOST_WORKERS_ON_WINDOWS = 61  # the limit of ProcessPoolExecutor there

_worker: tuple[Recipe, int]  # in a worker process: what its jobs share, and its number


def run_locally(recipe: Recipe, jobs: Sequence[Job], workers: int) -> Outcomes:
    """Yield each job with its record as it ends."""
    if workers == 1:
        yield from ((job, train(recipe, job)) for job in jobs)
        return

    # A dead worker breaks the whole pool, which does not say whose job killed it. So the oldest job is retried alone.
    waiting, alone = {job.run.name: job for job in jobs}, False
    while waiting:
        batch = list(waiting.values())[: 1 if alone else None]
        try:
            for job, record in _run_in_pool(recipe, batch, min(workers, len(batch))):
                yield waiting.pop(job.run.name), record
        except BrokenProcessPool:
            if alone:
                yield waiting.pop(batch[0].run.name), failure("its process died, perhaps for lack of memory")
        alone = not alone


def count_workers(recipe: Recipe, run_bytes: int, asked: int | None) -> int:
    """By default as many as the cores, the GPUs and the memory serve. Each worker makes its own copies of the data."""
    if asked is None:
        data = recipe.clean_data()
        values = sum(split.x.numel() for split in (data.train, data.val, data.test))
        needed = WORKER_BYTES + BYTES_PER_VALUE * values + (0 if recipe.gpus else run_bytes)
        processors = joblib.cpu_count() // recipe.threads
        if recipe.gpus:
            processors = recipe.gpus * min(runs_per_gpu(run_bytes), max(1, processors // recipe.gpus))
        asked = max(1, int(min(processors, total_memory() / needed)))
    asked = whole_number("workers", asked)
    return min(asked, MOST_WORKERS_ON_WINDOWS) if sys.platform == "win32" else asked


def _can_fork(recipe: Recipe) -> bool:
    """Whether workers can be forked, which shares data and imports. CUDA, OpenMP and autograd threads forbid it."""
    if sys.platform != "linux" or recipe.threads > 1 or recipe.gpus:
        return False
    # Whether autograd has started its threads depends on all that this process has done, and only a child can tell.
    child = multiprocessing.get_context("fork").Process(target=_try_autograd)
    child.start()
    child.join()
    return child.exitcode == 0


def _try_autograd() -> None:
    try:
        with torch.inference_mode(False):
            torch.ones((), requires_grad=True).square().backward()
    except RuntimeError:
        sys.exit(1)


def _run_in_pool(recipe: Recipe, jobs: Sequence[Job], workers: int) -> Outcomes:
    # Unlike "spawn", loky does not run the user's script again, and it can send classes that the script defines.
    context: Any = multiprocessing.get_context("fork") if _can_fork(recipe) else get_context("loky")
    workers_end, parents_end = context.Pipe(duplex=False)
    numbers = context.SimpleQueue()
    for number in range(workers):
        numbers.put(number)
    arguments = (recipe, numbers, workers_end, parents_end)
    with workers_end, ProcessPoolExecutor(workers, context, _start_worker, arguments) as pool, parents_end:
        futures = {pool.submit(_work, job): job for job in jobs}
        for future in as_completed(futures):
            yield futures.pop(future), future.result()


def _start_worker(recipe: Recipe, numbers: SimpleQueue, workers_end: Connection, parents_end: Connection) -> None:
    def exit_with_parent() -> None:
        """The pipe closes when the parent leaves the pool, is interrupted or is killed."""
        multiprocessing.connection.wait([workers_end])
        os._exit(0)

    global _worker
    gc.freeze()  # or each collection would visit, and so copy, every object that came with the fork
    torch.set_num_threads(recipe.threads)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    parents_end.close()
    threading.Thread(target=exit_with_parent, daemon=True).start()
    _worker = recipe, numbers.get()


def _work(job: Job) -> Record:
    recipe, number = _worker
    return train(recipe, job, worker=number)
