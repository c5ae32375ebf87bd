"""`recaffe finetune PHOTOS OUT --model small`, from Python: a small classifier, from nothing."""

import argparse
import shlex

import recaffe

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("photos", help="the folder that holds the classes' folders")
parser.add_argument("output", help="where the definitions and weights go")
parser.add_argument("--size", type=int, default=64, help="the side that photos are resized to")
parser.add_argument("--iterations", type=int, default=1000)

done = recaffe.finetune(**vars(parser.parse_args()), model="small", overwrite=True, report=print)
command = ["recaffe", "classify", str(done.model), str(done.weights)]
print("To classify new photos:\n ", shlex.join(command), "PHOTO_OR_FOLDER")
