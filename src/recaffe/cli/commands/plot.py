"""Draw the losses, test scores and learning rate in a training log, ours or Caffe's."""

import argparse
from pathlib import Path

from recaffe.cli.flags import Parser
from recaffe.errors import UsageError
from recaffe.formats.atomic import atomic_file
from recaffe.solver.training_log import COLUMNS, TrainingLog, read_log

_MOST_CURVES = 10


def add_flags(parser: Parser) -> None:
    parser.add_argument("log", metavar="LOG", help="the log of `caffe train`")
    parser.add_argument(
        "image", metavar="IMAGE", nargs="?", help="a .png, .svg or .pdf (default: LOG.png)"
    )


def run(flags: argparse.Namespace) -> None:
    try:
        import matplotlib
        from matplotlib.figure import Figure
    except ImportError:
        raise UsageError('Plotting needs matplotlib: pip install "recaffe[plot]"') from None

    panels = _panels(read_log(flags.log))
    if not panels:
        raise UsageError(f"{flags.log} shows no loss or score; set `display` in the solver.")
    path = Path(flags.image or f"{flags.log}.png")
    kind = path.suffix[1:].lower()
    figure = Figure(figsize=(8, 2.8 * len(panels)), layout="constrained")
    if kind not in figure.canvas.get_supported_filetypes():
        raise UsageError(f"{path}: the name must end in .png, .svg, .pdf or another image format.")
    # Dollar signs in a blob's name are not mathematics.
    with matplotlib.rc_context({"text.parse_math": False}), atomic_file(path) as staged:
        grid = figure.subplots(len(panels), sharex=True, squeeze=False)[:, 0]
        for axes, (title, curves) in zip(grid, panels.items(), strict=True):
            for label, points in list(curves.items())[:_MOST_CURVES]:
                marker = "." if label.startswith("test") else ""
                axes.plot(*zip(*sorted(points.items()), strict=True), label=label, marker=marker)
            axes.set_ylabel(title)
            axes.grid(alpha=0.3)
            axes.legend()
        grid[-1].set_xlabel("Iteration")
        figure.savefig(staged, format=kind, dpi=120)
    print(f"Wrote {path}")


def _panels(log: TrainingLog) -> dict[str, dict[str, dict[int, float]]]:
    panels = {
        "Loss": {"training": log.losses} if log.losses else {},
        "Score": {},
        "Learning rate": {"rate": log.rates} if log.rates else {},
    }
    for row in log.test:
        for name, value in row.items():
            if name not in COLUMNS:
                curves = panels["Loss" if "loss" in name.lower().split("/")[-1] else "Score"]
                curves.setdefault(f"test {name}", {})[int(row["NumIters"])] = value
    return {title: curves for title, curves in panels.items() if curves}
