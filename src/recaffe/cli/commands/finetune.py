"""Train a classifier on your own photos, starting from a pretrained net.

PHOTOS has a folder for each class. OUT gets ordinary Caffe files, with the best weights in
model.caffemodel. After Ctrl-C, the same command goes on.

  recaffe finetune photos
  recaffe finetune photos out --model resnet50 --epochs 20
  recaffe finetune photos out --model deploy.prototxt --weights net.caffemodel --mean_value 110
"""

import argparse
import functools

from recaffe.cli.flags import Parser, at_least
from recaffe.cli.shared import devices, images
from recaffe.inspection.wording import printable
from recaffe.workflows.finetune.run import finetune

QUIET = True
_SETTINGS = "model weights epochs iterations batch rate size test_share seed overwrite precision"


def add_flags(parser: Parser) -> None:
    add = parser.add_argument
    add("photos", metavar="PHOTOS", help="the folder that holds the classes' folders")
    add("output", metavar="OUT", nargs="?", help="the folder to write (default: PHOTOS_model)")
    add("--model", default="resnet18", help="a ResNet of timm's, a file, or small for a new net")
    add("--weights", metavar="FILE", help="those of a --model that is a file")
    add("--epochs", type=at_least(1), help="passes over the photos (default: 10; small: 40)")
    add("--iterations", type=at_least(1), help="or else a number of batches")
    add("--batch", type=at_least(1), default=16, help="photos in one iteration")
    add("--rate", type=float, help="Adam's first learning rate (default: 0.0005; small: 0.002)")
    add("--size", type=at_least(1), help="the side of the net's input (default: the model's)")
    add("--test_share", type=float, default=0.2, help="of each class, held out to test on")
    add("--seed", type=at_least(0), default=0, help="for the split and the training")
    parser.add_switch("overwrite", "start again in a folder that holds another run")
    images.add_preparation_flags(parser, geometry=False)
    devices.add_flags(parser)


def run(flags: argparse.Namespace) -> None:
    done = finetune(
        flags.photos,
        flags.output,
        device=devices.one_device(flags),
        report=functools.partial(print, flush=True),
        show_progress=True,
        **{name: getattr(flags, name) for name in _SETTINGS.split()},
        **images.preparation(flags),
    )
    if done.skipped:
        print(f"{len(done.skipped)} file(s) could not be read, and were skipped:")
        print(*(f"  {printable(path)}" for path in done.skipped), sep="\n")
    print(f"The best accuracy on the photos held out is {done.accuracy:.3f}. To use the model:")
    print(f'  recaffe classify "{done.model}" "{done.weights}" PHOTO_OR_FOLDER')
