"""Time recaffe beside its peers, each in its own process, alternating in one run.

Markdown goes to standard output and progress to standard error. The exit status is 1 if an engine
crashed or disagreed with its peers.
"""

from __future__ import annotations

import argparse
import json
import logging
import os
import platform
import signal
import sys
import tempfile
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from benchmarks import families, nets, scenarios, steps
from benchmarks.bench import ENGINES, Bench, log, missing
from benchmarks.family_nets import FITTED, HELD_OUT
from benchmarks.files import Files
from benchmarks.report import Table

SUITES: dict[str, Callable[[Bench], Iterator[Table]]] = {
    **steps.SUITES,
    **families.SUITES,
    **scenarios.SUITES,
}


def _names(known: Collection[str], default: Collection[str] = ()) -> dict[str, Any]:
    """The settings of an argument that is a comma-separated list of `known` names, or "all"."""

    def parse(text: str) -> list[str]:
        names = list(known if text == "all" else dict.fromkeys(text.split(",")))
        if unknown := [name for name in names if name not in known]:
            raise argparse.ArgumentTypeError(f"{unknown[0]!r} is not one of {', '.join(known)}")
        return names

    described = f"comma-separated, of {', '.join(known)} (default: %(default)s)"
    return {"type": parse, "default": ",".join(default) or "all", "help": described}


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive whole number")
    return int(text)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("suites", nargs="?", **_names(SUITES, ["train", "infer"]))
    add("--nets", **_names([*nets.NAMES, *FITTED, *HELD_OUT]))
    add("--engines", **_names(ENGINES))
    add("--rounds", type=_count, help="turns for each engine (default: the suite's own)")
    add("--seconds", type=float, default=Bench.seconds, help="of a turn (default: %(default)s)")
    add("--threads", type=_count, help="for every engine (default: each one's own choice)")
    add("--tuned", action="store_true", help="add a column for recaffe after `recaffe tune`")
    add("--json", type=Path, metavar="FILE", help="also write the tables to this file")
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    parser = _parser()
    settings = vars(parser.parse_args(arguments))
    suites, json_file = settings.pop("suites"), settings.pop("json")
    if json_file and not json_file.parent.is_dir():
        parser.error(f"there is no folder {json_file.parent} for the JSON file")
    for engine in list(settings["engines"]):
        if reason := missing(engine):
            log.warning("%s is left out: %s", ENGINES[engine], reason)
            settings["engines"].remove(engine)
    machine = f"{platform.platform()}, {os.cpu_count()} processors"
    print(f"{machine}; threads: {settings['threads'] or 'all'}\n")
    tables = []
    with tempfile.TemporaryDirectory(prefix="recaffe-benchmarks-") as folder:
        bench = Bench(Files(Path(folder)), **settings)
        for suite in suites:
            for table in SUITES[suite](bench):
                print(table.markdown(), flush=True)
                tables.append({"suite": suite, **asdict(table)})
    for failure in bench.failures:
        print(f"- {failure.splitlines()[0]}")
    if json_file:
        record = {"machine": machine, **settings, "tables": tables, "failures": bench.failures}
        json_file.write_text(json.dumps(record, indent=1))
    return 1 if bench.failures else 0


if __name__ == "__main__":
    logging.basicConfig(level=logging.INFO, format="%(message)s")
    # Unwind when terminated, or stopped workers would be left behind.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    sys.exit(main())
