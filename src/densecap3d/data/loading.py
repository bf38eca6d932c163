"""Worker processes that build batches ahead of the step."""

import gc
import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch.utils.data import DataLoader

from densecap3d.data.dataset import BatchDataset
from densecap3d.data.sampling import Draw, Plan
from densecap3d.structures.batch import Batch
from densecap3d.structures.signals import STOP_SIGNALS

MAX_WORKERS = 16


class PlanLoader:
    """Yields the batches of whatever `plan` gives at that moment, from workers that outlive a pass.

    Nothing is built before the first batch is asked for, since Lightning starts a pass that it drops each
    epoch. If a worker is killed, `failure` says so, and this process builds the rest.
    """

    def __init__(
        self, dataset: BatchDataset, plan: Callable[[], Plan], workers: int, pin_memory: bool
    ) -> None:
        self.batches, self.plan = dataset, plan
        self.failure: str | None = None
        self.queue: list[list[Draw]] = []
        self._new_workers = partial(
            DataLoader,
            dataset,
            batch_size=None,
            sampler=self.queue,
            num_workers=workers,
            persistent_workers=workers > 0,
            worker_init_fn=_start_worker,
            pin_memory=pin_memory,
            generator=torch.Generator(),
        )
        self.workers = self._new_workers()

    def close(self) -> None:
        """End the workers now. Left to the garbage collector, each would hold the process up for 5 s."""
        self.workers = self._new_workers()

    def __len__(self) -> int:
        return len(self.plan())

    def __iter__(self) -> Iterator[Batch]:
        self.queue[:], done = self.plan().batches(), 0
        if not self.failure:
            try:
                batches = iter(self.workers)
                _notice_deaths_only_when_loading(self.workers.num_workers)
                for batch in batches:
                    done += 1
                    yield batch
            except (
                Exception
            ) as error:  # a fault of the data comes again below, without the worker's traceback
                if not self.workers.num_workers:
                    raise
                self.failure = f"a loader worker failed or was killed ({type(error).__name__})"
        yield from map(self.batches.__getitem__, self.queue[done:])


def cores() -> int:
    """How many cores this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def default_workers(device: torch.device, local_processes: int) -> int:
    """Loader processes for one device. On a CPU, they take their cores from the training step."""
    own = cores() // local_processes
    if int(os.environ.get("SLURM_NTASKS", 1)) > 1 and "SLURM_CPUS_PER_TASK" in os.environ:
        own = min(cores(), int(os.environ["SLURM_CPUS_PER_TASK"]))  # srun has shared them out already
    return min(own // 8 if device.type == "cpu" else max(own - 1, 1), MAX_WORKERS)


def _notice_deaths_only_when_loading(workers: int) -> None:
    """PyTorch's handler raises wherever the program is, which may be halfway through an optimiser's step."""
    if workers and hasattr(signal, "SIGCHLD") and threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)


def _start_worker(_: int) -> None:
    gc.freeze()  # a collection would write to, and so copy, every page of objects that came with the fork
    if sys.platform == "linux":
        signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
        threading.Thread(target=_obey_only_the_parent, daemon=True).start()
    else:
        signal.signal(signal.SIGINT, signal.SIG_IGN)


def _obey_only_the_parent() -> None:
    """A run needs its workers until it has saved."""
    parent = multiprocessing.parent_process()
    while parent and signal.sigwaitinfo(STOP_SIGNALS).si_pid != parent.pid:
        pass
    os._exit(0)
