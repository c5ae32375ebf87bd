"""Write one HTML page of a net, to pan, zoom and search. It works offline.

The page shows each layer's settings and shapes, which layers are fused, and any mistakes. With
WEIGHTS it shows the first filters. It needs recaffe[view].

  recaffe view deploy.prototxt --open
  recaffe view deploy.prototxt net.caffemodel --time --output net.html
"""

import argparse
import webbrowser
from pathlib import Path

from recaffe.backends.base import Timing
from recaffe.cli.flags import Parser, at_least
from recaffe.cli.shared import devices, model_files
from recaffe.errors import DefinitionError, UsageError
from recaffe.formats.atomic import atomic_file, protect_inputs
from recaffe.inspection.survey import Survey, tell_apart
from recaffe.inspection.timing import measure
from recaffe.runtime.nets import open_net

QUIET = True


def add_flags(parser: Parser) -> None:
    model_files.add_flags(parser, trained=False)
    parser.add_argument(
        "--output",
        metavar="FILE",
        help="default: MODEL's name with .html, in the working directory",
    )
    parser.add_switch("open", "open the page in a browser")
    parser.add_switch("time", "run the forward pass on the device, and show each kernel's time")
    parser.add_argument("--iterations", type=at_least(1), default=10, help="passes to time")
    devices.add_flags(parser)


def run(flags: argparse.Namespace) -> None:
    try:
        import pygraphviz  # noqa: F401
    except ImportError:
        raise UsageError('The page needs PyGraphviz: pip install "recaffe[view]"') from None
    from recaffe.inspection.page import render

    path = Path(flags.output or f"{Path(flags.model).stem}.html")
    protect_inputs([flags.model, flags.weights], path)
    survey = model_files.survey(flags)
    if not survey.entries:
        raise DefinitionError(f"{flags.model}: it has no layers in this phase; try --phase.")
    page = render(survey, *_timed(survey, flags)) if flags.time else render(survey)
    with atomic_file(path) as staged:
        staged.write_text(page, "utf-8")
    count = len(survey.problems)
    print(f"Wrote {path}" + f", which lists {count} problem(s)" * bool(count))
    if flags.open and not webbrowser.open(path.resolve().as_uri()):
        print("No browser was found to open it.")


def _timed(survey: Survey, flags: argparse.Namespace) -> tuple[list[Timing], str]:
    file, device = survey.file.with_definition(survey.definition), devices.one_device(flags)
    net = open_net(file, flags.weights, None, device=device, options=devices.options(flags))
    tell_apart(net.layers)
    return measure(net, net.forward, flags.iterations)[1], net.backend.name
