"""Carries out runs in parallel, in worker processes that each use one GPU or a fraction of the cores."""

import os
import sys
import threading
from concurrent.futures import as_completed
from contextlib import ExitStack
from typing import Never

import psutil
import torch
from tqdm import tqdm

from zoo.ablation.runs import Run
from zoo.errors import ZooError, add_error_context, import_optional
from zoo.hardware import tune_process_allocator


def execute_runs(runs: list[Run], device: str, worker_count: int) -> None:
    """Carry out `runs`, in this process if `worker_count` is 1."""
    worker_count = min(worker_count, len(runs))
    with tqdm(total=len(runs), unit="run", mininterval=0.1 if sys.stderr.isatty() else 30) as progress:
        if worker_count > 1:
            _execute_in_workers(runs, device, worker_count, progress)
            return
        for run in runs:
            _execute_run(run, device)
            progress.update()


def _execute_in_workers(runs: list[Run], device: str, worker_count: int, progress: tqdm[Never]) -> None:
    # Unlike multiprocessing, loky does not run the user's script again, and can send classes that it defines.
    loky = import_optional("loky", "reports")
    devices = [device]
    if device == "cuda":
        devices = [f"cuda:{index}" for index in range(min(torch.cuda.device_count(), worker_count))]
    environment = {"OMP_NUM_THREADS": str(max(torch.get_num_threads() // worker_count, 1)), "TQDM_DISABLE": "1"}

    with ExitStack() as cleanup:
        futures = []
        for index, worker_device in enumerate(devices):
            executor = loky.ProcessPoolExecutor(
                worker_count // len(devices), initializer=_initialize_worker, initargs=(os.getpid(),), env=environment
            )
            cleanup.callback(executor.shutdown, kill_workers=True)  # Saves are atomic, so no run is corrupted.
            futures += [executor.submit(_execute_run, run, worker_device) for run in runs[index :: len(devices)]]
        try:
            for future in as_completed(futures):
                future.result()
                progress.update()
        except loky.BrokenProcessPool as error:
            cause = str(error).partition(". ")[0]
            raise ZooError(f"a worker failed: {cause}. Repeat the command to resume, perhaps with --jobs 1.") from error


def _execute_run(run: Run, device: str) -> None:
    with add_error_context(run.arm.name):
        run.train_and_measure(device)


def _initialize_worker(parent_pid: int) -> None:
    def exit_with_parent() -> None:
        """If the study is killed, its runs must not stay locked for the next attempt."""
        while psutil.Process().ppid() == parent_pid:
            threading.Event().wait(0.1)
        os._exit(1)

    tune_process_allocator()
    tqdm.set_lock(threading.RLock())  # Its default lock is a system semaphore, which a killed process would leak.
    threading.Thread(target=exit_with_parent, daemon=True).start()
