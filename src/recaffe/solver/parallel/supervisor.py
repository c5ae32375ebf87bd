"""Starting a process for each rank on this machine, and ending them all if one fails."""

from __future__ import annotations

import multiprocessing
import os
import signal
import threading
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import wait

from recaffe.errors import DeviceError
from recaffe.solver import signals


def supervise(work: Callable[[int], None], count: int) -> int:
    """Run `work(rank)`, which must pickle, in `count` processes. Returns an exit status.

    Signals are passed to rank 0, which tells the others when they next meet.
    """
    # CUDA does not survive a fork.
    context = multiprocessing.get_context("spawn")
    processes = [context.Process(target=_run, args=(work, rank)) for rank in range(count)]

    def forward(number: int) -> None:
        # On Windows this would kill, and the console has told every process anyway.
        if os.name == "posix" and processes[0].pid and processes[0].exitcode is None:
            with suppress(ProcessLookupError):
                os.kill(processes[0].pid, number)

    names = "SIGINT", "SIGHUP", "SIGTERM", "SIGBREAK"
    numbers = {name: getattr(signal, name, 0) for name in names}
    try:
        for process in processes:
            process.start()
        with signals.handling(numbers, forward):
            running = {process.sentinel: rank for rank, process in enumerate(processes)}
            while running:
                ended = wait(list(running))
                rank = running.pop(next(sentinel for sentinel in running if sentinel in ended))
                processes[rank].join()
                if (status := processes[rank].exitcode or 0) < 0:
                    raise DeviceError(
                        f"Rank {rank} was ended by signal {-status}, so the others were stopped. "
                        "Resume from the last snapshot."
                    )
                if status:
                    return status
        return 0
    finally:
        for process in processes:
            if process.pid:
                process.kill()
                process.join()


def _run(work: Callable[[int], None], rank: int) -> None:
    def follow_parent() -> None:
        parent = multiprocessing.parent_process()
        assert parent is not None
        parent.join()
        os._exit(1)

    threading.Thread(target=follow_parent, daemon=True).start()
    work(rank)
