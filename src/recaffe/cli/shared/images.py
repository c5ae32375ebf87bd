"""What the commands that read image files share."""

import argparse
import re
from typing import Any

from recaffe.cli.flags import Parser, at_least, numbers
from recaffe.errors import UsageError


def shape(text: str) -> tuple[int, ...]:
    """An argparse type: `3,224,224`."""
    return tuple(map(at_least(1), re.split("[,x]", text)))


def add_arguments(parser: Parser) -> None:
    parser.add_argument("images", metavar="IMAGE", nargs="+", help="image files, or folders")
    parser.add_argument("--batch", type=at_least(1), default=16, help="images in one pass")


def add_preparation_flags(parser: Parser, *, geometry: bool = True) -> None:
    group = parser.add_argument_group("preparing images, where the model's files do not say how")
    add = group.add_argument
    if geometry:
        add(
            "--resize", type=shape, metavar="H,W", help="or the shorter side (default: the input's)"
        )
        add("--crop", type=shape, metavar="H,W", help="or one side: the centre that is kept")
    add("--mean_file", metavar="FILE", help="a mean image to subtract")
    add("--mean_value", type=numbers, metavar="B,G,R", help="or one value, or one a channel")
    add("--scale", type=float, help="what to multiply by afterwards")
    add("--std", type=numbers, metavar="B,G,R", help="what to divide each channel by")
    parser.add_switch("rgb", "the net takes RGB, not BGR; give the mean in that order too")
    parser.set_defaults(rgb=None)


def preparation(flags: argparse.Namespace) -> dict[str, Any]:
    """Those flags, as `recaffe.load` takes them."""
    if flags.mean_file and flags.mean_value:
        raise UsageError("give --mean_file or --mean_value, but not both")
    settings = {name: getattr(flags, name) for name in ("scale", "std", "rgb")}
    if "resize" in flags:
        is_side = flags.resize and len(flags.resize) == 1
        settings |= {"size": flags.resize[0] if is_side else flags.resize, "crop": flags.crop}
    return {"mean": flags.mean_file or flags.mean_value, **settings}
