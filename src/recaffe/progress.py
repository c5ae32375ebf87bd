"""A progress bar, drawn only when a person is watching."""

import contextlib
import sys
from collections.abc import Callable, Iterator


@contextlib.contextmanager
def progress(
    description: str, total: int | None, is_wanted: bool = True
) -> Iterator[Callable[[int], None]]:
    """Yield `advance(steps)`. Log lines scroll above the bar, which vanishes when done."""
    if not (is_wanted and sys.stderr.isatty()):
        yield lambda steps: None
        return

    from rich import progress as bars
    from rich.console import Console

    with bars.Progress(
        bars.TextColumn("{task.description}", markup=False),
        bars.BarColumn(),
        bars.MofNCompleteColumn(),
        bars.TimeRemainingColumn(),
        console=Console(stderr=True, soft_wrap=True),
        transient=True,
        redirect_stdout=sys.stdout.isatty(),
        refresh_per_second=4,
    ) as bar:
        task = bar.add_task(description, total=total)
        yield lambda steps: bar.advance(task, steps)
