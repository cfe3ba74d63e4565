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
from multiprocessing.sharedctypes import Synchronized

import joblib
import torch

from lipreg.data.memory import total_memory
from lipreg.study.folder import Record
from lipreg.study.training import Job, Outcomes, Protocol, failure, train

WORKER_BYTES, BYTES_PER_VALUE = 2**30, 16

_worker: tuple[Protocol, int]  # in a worker process: what its jobs share, and its number


def run_locally(protocol: Protocol, jobs: Sequence[Job], workers: int | None) -> Outcomes:
    """Yield each job with its record as it ends."""
    workers = workers or _default_workers(protocol)
    if workers == 1:
        yield from ((job, train(protocol, job)) for job in jobs)
        return

    # A worker that dies takes its pool along, and nothing tells whose job it was. So the oldest goes again, alone.
    waiting, alone = {job.run.name: job for job in jobs}, False
    while waiting:
        batch = list(waiting.values())[: 1 if alone else None]
        try:
            for job, record in _run_in_pool(protocol, batch, min(workers, len(batch))):
                yield waiting.pop(job.run.name), record
        except BrokenProcessPool:
            if alone:
                yield waiting.pop(batch[0].run.name), failure("its process died, perhaps for lack of memory")
        alone = not alone


def _default_workers(protocol: Protocol) -> int:
    """One for each GPU, or else each core, but no more than the memory holds: each makes its own copies of the data."""
    data = protocol.data.variant(noise=0.0, seed=0)
    needed = WORKER_BYTES + BYTES_PER_VALUE * sum(split.x.numel() for split in (data.train, data.val, data.test))
    processors = torch.cuda.device_count() or joblib.cpu_count() // protocol.threads
    return max(1, int(min(processors, total_memory() / needed)))


def _run_in_pool(protocol: Protocol, jobs: Sequence[Job], workers: int) -> Outcomes:
    # A fork shares the data and the imports, as a DataLoader's does. CUDA and OpenMP's threads do not survive one.
    can_fork = sys.platform == "linux" and protocol.threads == 1 and not torch.cuda.device_count()
    context = multiprocessing.get_context("fork" if can_fork else "spawn")
    lifeline, parents_end = context.Pipe(duplex=False)
    arguments = (protocol, context.Value("i", 0), lifeline, parents_end)
    with lifeline, ProcessPoolExecutor(workers, context, _start_worker, arguments) as pool, parents_end:
        futures = {pool.submit(_work, job): job for job in jobs}
        for future in as_completed(futures):
            yield futures[future], future.result()


def _start_worker(protocol: Protocol, count: Synchronized, lifeline: Connection, parents_end: Connection) -> None:
    def exit_with_parent() -> None:
        """The line closes when the parent leaves the pool, is interrupted or is killed."""
        multiprocessing.connection.wait([lifeline])
        os._exit(0)

    global _worker
    gc.freeze()  # or each collection would visit, and so copy, every object that came with the fork
    torch.set_num_threads(protocol.threads)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    parents_end.close()
    threading.Thread(target=exit_with_parent, daemon=True).start()
    with count.get_lock():
        _worker = protocol, count.value
        count.value += 1


def _work(job: Job) -> Record:
    protocol, number = _worker
    return train(protocol, job, worker=number)
