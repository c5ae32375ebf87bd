"""`recaffe finetune PHOTOS OUT --model DEPLOY --weights WEIGHTS`, from Python."""

import argparse
import shlex

import recaffe

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model", help="the trained net's deploy definition")
parser.add_argument("weights", help="its caffemodel")
parser.add_argument("photos", help="the folder that holds the classes' folders")
parser.add_argument("output", help="where the definitions and weights go")
parser.add_argument("--mean", type=float, nargs="+", help="as trained: 104 117 123")
parser.add_argument("--scale", type=float, default=1, help="as trained, applied after the mean")
parser.add_argument("--iterations", type=int, default=300)

done = recaffe.finetune(**vars(parser.parse_args()), rate=2e-4, overwrite=True, report=print)
command = ["recaffe", "classify", str(done.model), str(done.weights)]
print("To classify new photos:\n ", shlex.join(command), "PHOTO_OR_FOLDER")
