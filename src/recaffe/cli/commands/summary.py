"""List a net's layers with their shapes, parameters, arithmetic and memory, and its mistakes.

It needs neither weights nor data, and goes on past a layer that is wrong. The exit status is 1 if
there is an error, and 0 if there are only warnings.

  recaffe summary deploy.prototxt --shape 8,3,300,300
  recaffe summary train_val.prototxt start.caffemodel --solver solver.prototxt
"""

import argparse

from rich.cells import cell_len

from recaffe.cli.flags import Parser
from recaffe.cli.shared import model_files
from recaffe.inspection.entry import Entry
from recaffe.inspection.mistakes import check_solver
from recaffe.inspection.wording import bytes_text, count_text, printable, shape_text, totals

QUIET = True
_HEADINGS = ("Layer", "Type", "Output", "Parameters", "Multiply-adds", "Memory")
_WORDY_COLUMNS = 3


def add_flags(parser: Parser) -> None:
    model_files.add_flags(parser, trained=False)
    parser.add_argument("--solver", metavar="FILE", help="also check this solver definition")


def run(flags: argparse.Namespace) -> int:
    survey = model_files.survey(flags)
    if flags.solver:
        check_solver(survey, flags.solver)
    rows = [_HEADINGS, *map(_row, survey.entries)]
    widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]
    lines = [f"{printable(survey.name)} ({'TRAIN' if survey.training else 'TEST'})", ""]
    lines += [_aligned(row, widths) for row in rows]
    lines += ["", *(f"{name + ':':15}{figure}" for name, figure in totals(survey).items())]
    lines += [""] * bool(survey.problems)
    for problem in survey.problems:
        lines.append(f"{'Error' if problem.is_error else 'Warning'}: {printable(problem.message)}")
    print("\n".join(lines))
    return int(any(problem.is_error for problem in survey.problems))


def _row(entry: Entry) -> tuple[str, ...]:
    return (
        printable(entry.name),
        printable(entry.definition.type),
        ", ".join(map(shape_text, entry.shapes)) if entry.wired else "?",
        f"{entry.parameters:,}" if entry.parameters else "",
        count_text(entry.multiply_adds) if entry.multiply_adds else "",
        bytes_text(entry.blob_bytes) if entry.blob_bytes else "",
    )


def _aligned(row: tuple[str, ...], widths: list[int]) -> str:
    cells = []
    for column, (text, width) in enumerate(zip(row, widths, strict=True)):
        space = " " * (width - cell_len(text))
        cells.append(text + space if column < _WORDY_COLUMNS else space + text)
    return "  ".join(cells).rstrip()
