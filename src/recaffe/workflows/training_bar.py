"""A solver's progress bar, drawn only when a person is watching."""

import contextlib
import math
import sys
import time
from collections import deque
from collections.abc import Iterator

from recaffe.solver.nets import batch_size
from recaffe.solver.solver import Progress, Solver

_SECONDS_BETWEEN_UPDATES = 0.2


@contextlib.contextmanager
def training_bar(solver: Solver) -> Iterator[None]:
    """Log lines scroll above the bar, which vanishes when done."""
    if not sys.stderr.isatty() or solver.rank:
        yield
        return

    from rich import progress as bars
    from rich.console import Console

    bar = bars.Progress(
        bars.BarColumn(bar_width=None),
        bars.MofNCompleteColumn(),
        bars.TextColumn("{task.description}", markup=False),
        bars.TimeRemainingColumn(compact=True),
        "left",
        console=Console(stderr=True, soft_wrap=True),
        transient=True,
        redirect_stdout=sys.stdout.isatty(),
        refresh_per_second=4,
    )
    task = bar.add_task("", total=solver.settings.max_iter, completed=solver.iteration)
    images = batch_size(solver.net) * solver.settings.iter_size * solver.world
    recent: deque[tuple[float, int]] = deque(maxlen=25)

    def update(progress: Progress) -> None:
        now = time.perf_counter()
        if recent and now < recent[-1][0] + _SECONDS_BETWEEN_UPDATES:
            return
        if not recent:
            # The iterations of a run that was resumed say nothing of this one's speed.
            bar.reset(task, completed=progress.iteration)
        recent.append((now, progress.iteration))
        then, before = recent[0]
        speed = (progress.iteration - before) * images / (now - then or 1)
        bar.update(task, completed=progress.iteration, description=summary(progress, speed))

    solver.observers.append(update)
    try:
        with bar:
            yield
    finally:
        solver.observers.remove(update)


def summary(progress: Progress, speed: float) -> str:
    parts = [] if math.isnan(progress.loss) else [f"loss {progress.loss:.3g}"]
    scores = [
        f"{name} {values[0]:.3f}"
        for outputs in progress.tests
        for name, values in outputs.items()
        if values.size == 1 and any(word in name.lower() for word in ("acc", "top"))
    ]
    return "  ".join([*parts, *scores[:1], *([f"{speed:,.0f} images/s"] if speed else [])])
