"""Plan the benchmark nets within the limits of GPUs that we lack, and run those plans.

    make opencl-profiles [ARGS="--gpus m1 mali --nets lenet --run"]

With --run, the float32 plans also run on opencl:0, beside the CPU back end. Sub-groups are
emulated, slowly, where its driver has none.
"""

import argparse
import itertools
import logging
import math
import sys
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np

from benchmarks import nets
from benchmarks.files import Files, Job
from recaffe import backends
from recaffe.backends.opencl import watchdog
from recaffe.formats.caffe.schema import pb
from recaffe.graph.views import View
from recaffe.net.net import Net
from recaffe.solver.solver import Solver
from tests.backends.opencl import profiles
from tests.support.numbers import relative_error

# A deep net's gradients are chaotic: real Caffe differs from itself by 2%.
TOLERANCES = {"infer": 1e-3, "train": 5e-2}


def longest_launch(planner):
    """The most work in one call of the driver."""
    most = 0
    for step in planner.steps:
        for launch in step.launches:
            work = watchdog.work(launch, step.flops)
            for box in watchdog.boxes(launch.groups, work, planner.hardware.longest_launch):
                most = max(most, work * math.prod(box.counts) / math.prod(launch.groups))
    return most


def check_limits(profile, planner):
    """The planner has itself refused any buffer that is too large, or one too many."""
    for launch in (launch for step in planner.steps for launch in step.launches):
        sizes = [16 if isinstance(x, View) else x.nbytes for x in launch.arguments]
        assert sum(sizes) <= profile.max_parameter_size, launch.name
        assert launch.group_size <= profile.max_work_group_size, launch.name
    assert longest_launch(planner) <= planner.hardware.longest_launch


def results(files, job, device):
    """The probabilities, or else the gradients of the weights."""
    if not job.train:
        net = Net(files.model(job), pb.TEST, device=device, exposes_blobs=False)
        net.load_weights(files.caffemodel(job.name))
        net.blobs["data"].send(np.load(files.data(job)))
        net.forward()
        return net.blobs["prob"].read()
    how = {"base_lr": 1, "lr_policy": "fixed", "max_iter": 9, "random_seed": 1}
    settings = pb.SolverParameter(net=str(files.model(job)), **how)
    solver = Solver(settings, device=device, exposes_blobs=False)
    solver.net.blobs["data"].send(np.load(files.data(job)))
    solver.net.blobs["label"].send(np.load(files.label(job)).astype(np.float32))

    def weights():
        return np.concatenate([each.blob.read().ravel() for each in solver.net.learnables])

    before = weights()
    solver.step(1)
    return before - weights()


def error_on(profile, files, job):
    real = backends.select("opencl:0")
    # These say what the compiler can do, and play no part in a float32 plan.
    own = {"is_cpu": real.hardware.is_cpu, "fp16_engine": "float", "int8_engine": None}
    backend = profiles.pretending(real.device, profile.hardware._replace(**own))
    expected = results(files, job, "cpu")
    with mock.patch.object(backends, "select", lambda name=None: backend):
        return relative_error(results(files, job, backend.name), expected)


def main(folder):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    for flag, names in {
        "gpus": profiles.PROFILES,
        "nets": nets.NAMES,
        "uses": profiles.USES,
    }.items():
        parser.add_argument(f"--{flag}", nargs="+", choices=names, default=list(names))
    parser.add_argument("--run", action="store_true", help="run the float32 plans too")
    flags, files, is_right = parser.parse_args(), Files(folder), True
    logging.disable()
    for gpu, name, use in itertools.product(flags.gpus, flags.nets, flags.uses):
        profile = profiles.PROFILES[gpu]
        if not profiles.uses(profile, [use]):
            continue
        planner = profiles.plan(profile, name, use)
        check_limits(profile, planner)
        share = planner.peak_bytes / profile.global_mem_size
        line = f"{gpu}, {name}, {use}: {share:.0%} of the memory"
        line += f", at most {longest_launch(planner) / 1e9:.1f} GFLOP in a launch"
        if flags.run and use in TOLERANCES:
            error = error_on(profile, files, Job(name, use == "train"))
            line += f", off the CPU's result by {error:.1g}"
            is_right &= error <= TOLERANCES[use]
        print(line, flush=True)
    return 0 if is_right else "A result is wrong."


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        sys.exit(main(Path(name)))
