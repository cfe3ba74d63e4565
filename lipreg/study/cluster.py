"""Run jobs on a Ray cluster. Data goes through its object store and records come back, so no disk is shared."""

import logging
from collections.abc import Iterator, Sequence
from concurrent.futures import as_completed
from contextlib import contextmanager
from functools import partial

from lipreg.study.recipe import Recipe, runs_per_gpu
from lipreg.study.training import Executor, Job, Outcomes, failure, train


@contextmanager
def connect(address: str, recipe: Recipe, run_bytes: int) -> Iterator[Executor]:
    """Join the running cluster at ``address``, unless this process has joined one already."""
    if address in ("", "local"):  # Ray would start a cluster that listens on every interface
        raise ValueError("ray must be the address of a running cluster, or 'auto'; on one machine, use workers")
    try:
        import ray
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError("a study on a cluster needs Ray: install lipreg with its extra [ray]") from error

    is_ours = not ray.is_initialized()
    if is_ours:
        ray.init(address, log_to_driver=False, logging_level=logging.WARNING)
    try:
        gpus = 1 / runs_per_gpu(run_bytes) if recipe.may_use_gpu and "GPU" in ray.cluster_resources() else 0
        # Without max_calls=0, Ray starts a new process, which imports torch again, for every task that has a GPU.
        task = ray.remote(num_cpus=recipe.threads, num_gpus=gpus, max_calls=0, max_retries=3)
        yield partial(_run, partial(task(train).remote, ray.put(recipe)))
    finally:
        if is_ours:
            ray.shutdown()


def _run(submit: partial, jobs: Sequence[Job]) -> Outcomes:
    from ray.exceptions import RayError

    references = [submit(job._replace(checkpoint=None)) for job in jobs]
    futures = {reference.future(): job for reference, job in zip(references, jobs, strict=True)}
    for future in as_completed(futures):
        try:
            yield futures[future], future.result()
        except RayError as error:  # Ray's retries after lost workers are used up
            yield futures[future], failure(f"{type(error).__name__}: {str(error).strip().splitlines()[-1]}")
