"""recaffe and PyTorch on a GPU, with the data already there."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from benchmarks import weights
from benchmarks.files import SGD, Files, Job
from benchmarks.weights import Array
from recaffe.backends.base import Options, Timing
from recaffe.formats.caffe.schema import pb
from recaffe.formats.caffe.weights import read_weights
from recaffe.net.net import Net
from recaffe.solver.solver import Solver

if TYPE_CHECKING:
    import torch

# The first pass compiles, and cuDNN's benchmark mode and graph capture want a few more.
_WARM_PASSES = 3


@dataclass
class Engine:
    """`run(n)` makes n passes and waits for them. `result` is the probabilities or the loss."""

    run: Callable[[int], None]
    result: Array
    launches: Callable[[], list[Timing]] = list


def ours(files: Files, job: Job, device: str, options: Options) -> Engine:
    solver = None
    if job.train:
        solver = Solver(files.solver(job), device=device, options=options, exposes_blobs=False)
        net = solver.net
        net.blobs["label"].data_memory.assign(np.load(files.label(job)))
    else:
        net = Net(files.model(job), pb.TEST, device=device, options=options, exposes_blobs=False)
        net.load_weights(files.caffemodel(job.name))
    net.blobs["data"].data_memory.assign(np.load(files.data(job)))

    def run(count: int) -> None:
        if solver:
            solver.step(count)
        else:
            for _ in range(count):
                net.forward()
        net.backend.synchronize()

    def launches() -> list[Timing]:
        timings: list[Timing] = []
        net.runner.timings = timings
        run(1)
        net.runner.timings = None
        return timings

    run(_WARM_PASSES)
    output = net.blobs["loss" if job.train else "prob"]
    return Engine(run, output.data_memory.copy(output.shape), launches)


def pytorch(
    files: Files, job: Job, precision: str, channels_last: bool, compiled: bool = False
) -> Engine:
    """With cuDNN's benchmark mode and the fused optimiser, replayed as a CUDA graph."""
    import torch

    from benchmarks.engines.pytorch import Model, memory_format

    torch.backends.cudnn.benchmark = True
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = precision == "tf32"
    half = {"fp16": torch.float16, "bf16": torch.bfloat16}.get(precision)
    images = torch.from_numpy(np.load(files.data(job))).cuda()
    layout = memory_format(images.ndim, channels_last)
    with torch.device("cuda"):
        model: Any = Model(job.layers, None if job.train else _weights(files, job.name))
    model, images = model.to(memory_format=layout), images.contiguous(memory_format=layout)
    if compiled:
        model.compile()
    if job.train:
        labels = torch.from_numpy(np.load(files.label(job))).long().cuda()
        optimiser = torch.optim.SGD(model.parameters(), **SGD, fused=True)  # type: ignore[arg-type]

        def step() -> torch.Tensor:
            optimiser.zero_grad()
            with torch.autocast("cuda", half, enabled=half is not None, cache_enabled=False):
                loss: Any = torch.nn.functional.cross_entropy(model(images), labels)
            loss.backward()
            optimiser.step()
            return torch.detach(loss)
    else:
        model, images = model.eval().to(half), images.to(half)

        def step() -> torch.Tensor:
            with torch.no_grad():
                return torch.softmax(model(images), 1)

    return _replayed(step)


def _weights(files: Files, name: str) -> weights.Weights:
    layers = read_weights(files.caffemodel(name))
    return {layer.name: [np.array(blob.data) for blob in layer.blobs] for layer in layers}


def _replayed(step: Callable[[], torch.Tensor]) -> Engine:
    import torch

    cuda: Any = torch.cuda
    side, graph = cuda.Stream(), cuda.CUDAGraph()
    side.wait_stream(cuda.current_stream())
    with cuda.stream(side):
        for _ in range(_WARM_PASSES):
            step()
    cuda.synchronize()
    with cuda.graph(graph):
        output = step()

    # The graph holds the addresses of what `step` refers to, but does not keep it alive.
    def run(count: int, owner: object = step) -> None:
        for _ in range(count):
            graph.replay()
        cuda.synchronize()

    run(1)
    return Engine(run, output.float().cpu().numpy())
