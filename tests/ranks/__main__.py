"""Runs checks on every rank, and writes what became of each to a folder.

Under torchrun this process is one rank. With --threads it holds all, each on its own device.
"""

import argparse
import faulthandler
import json
import os
import traceback
from pathlib import Path

import torch.distributed as dist

from benchmarks import thread_ranks
from ranks import asynchrony, axes, collectives, fusing, mishaps, parallelism, tables

CHECKS = (
    asynchrony.CHECKS
    | axes.CHECKS
    | collectives.CHECKS
    | fusing.CHECKS
    | mishaps.CHECKS
    | parallelism.CHECKS
    | tables.CHECKS
)


def run(names, folder):
    outcomes = {}
    try:
        for name in names:
            outcomes[name] = "did not finish"
            CHECKS[name](folder)
            outcomes[name] = "passed"
        dist.barrier()
        dist.destroy_process_group()
    except BaseException:
        (folder / f"failure-{name}").write_text(traceback.format_exc())
        traceback.print_exc()
        os._exit(1)  # or the other threads would wait for this one
    return outcomes


def write_outcomes(names, folder):
    path = folder / f"{dist.get_rank()}.json"
    path.write_text(json.dumps(run(names, folder)))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="+", choices=CHECKS)
    parser.add_argument("--threads", type=int)
    args = parser.parse_args()
    faulthandler.enable()
    if args.threads is None:
        # The default takes only the device's tensors, as NCCL does.
        on_the_host_too = {*asynchrony.CHECKS, *collectives.CHECKS, "die-while-saving"}
        backend = "tpu_dist" if set(args.names) & on_the_host_too else None
        dist.init_process_group(backend, timeout=thread_ranks.TIMEOUT)
        write_outcomes(args.names, args.folder)
        return
    for thread in thread_ranks.start(args.threads, lambda: write_outcomes(args.names, args.folder)):
        thread.join()


main()
