"""Runs cases in other processes, so that a crash or a hang costs one case."""

import dataclasses
import multiprocessing
import os
import queue
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

#: A hang is this long without finishing a group of trials. A case may have 1,440 samples.
MOST_SECONDS = 900
#: For a worker whose device is the strict plugin.
ON_STRICT = {"TORCH_TPU_PLATFORM": str(Path(__file__).parents[2] / "build" / "strict_plugin.so")}
# Every core has a worker, so splitting a program to compile its parts at once only costs time.
IN_ONE_PART = ("xla_cpu_parallel_codegen_split_count", 1)
# These make XLA's CPU compiler about three times as fast.
QUICK_COMPILES = [
    ("xla_cpu_use_fusion_emitters", False),
    ("xla_backend_optimization_level", 0),
    ("xla_llvm_disable_expensive_passes", True),
    IN_ONE_PART,
]


def _serve(connection, environment, quick):
    os.environ.update(environment, TORCH_TPU_QUICK_COMPILES="0")
    # The strict plugin has no such options.
    if quick and os.environ["TORCH_TPU_PLATFORM"].endswith("strict_plugin.so"):
        flags = (f"--{name}={str(value).lower()}" for name, value in QUICK_COMPILES)
        os.environ["XLA_FLAGS"] = " ".join(flags)
    import torch

    from conformance import running
    from torch_tpu import _C
    from torch_tpu._runtime import config, plugins

    plugin = plugins.prepare_plugin(config.read())
    if os.environ["TORCH_TPU_PLATFORM"] == "cpu":
        plugin.compile_options.extend(QUICK_COMPILES if quick else [IN_ONE_PART])
    with mock.patch.object(plugins, "prepare_plugin", return_value=plugin):
        torch.tpu.init()
    _C.set_parting(_C.Choice.never)  # an op's samples look like a loop that never settles
    torch.set_num_threads(1)
    running.PROGRESS_LISTENERS.append(lambda: connection.send(None))
    while job := connection.recv():
        case, options = job
        connection.send(dataclasses.asdict(case.run(**options)))


class Worker:
    def __init__(self, environment, quick=True):
        self._environment, self._quick, self._process = environment, quick, None

    def _start(self):
        context = multiprocessing.get_context("spawn")
        self._connection, theirs = context.Pipe()
        self._process = context.Process(
            target=_serve, args=(theirs, self._environment, self._quick), daemon=True
        )
        self._process.start()
        theirs.close()

    def stop(self):
        if self._process is not None:
            self._process.kill()
            self._process.join()
        self._process = None

    def run(self, case, options):
        """The case's Outcome, as a dict."""
        if self._process is None:
            self._start()
        started = time.monotonic()
        try:
            self._connection.send((case, options))
            outcome = None
            while outcome is None:
                heard = self._connection.poll(MOST_SECONDS)
                outcome = self._connection.recv() if heard else {"failures": {"process": "a hang"}}
        except (EOFError, ConnectionError):
            self._process.join()
            outcome = {"failures": {"process": f"a crash, with exit code {self._process.exitcode}"}}
        if "process" in outcome["failures"]:
            self.stop()
        return outcome | {"quick": self._quick, "seconds": round(time.monotonic() - started, 2)}


def run_in_parallel(jobs, processes, environment, quick=True):
    """Yields each job's case and outcome, in order. A job is a case and the options of its run."""
    workers = [Worker(environment, quick) for _ in range(processes)]
    idle = queue.SimpleQueue()
    for worker in workers:
        idle.put(worker)

    def run(job):
        worker = idle.get()
        try:
            return job[0], worker.run(*job)
        finally:
            idle.put(worker)

    pool = ThreadPoolExecutor(processes)
    try:
        yield from pool.map(run, jobs)
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
        for worker in workers:
            worker.stop()
