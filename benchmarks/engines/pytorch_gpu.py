"""PyTorch on a GPU, replayed as a CUDA graph, with cuDNN's benchmark mode."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn
from torch.nn.utils.fusion import fuse_conv_bn_eval

from benchmarks.engines import on_gpu
from benchmarks.engines.on_gpu import Engine
from benchmarks.engines.pytorch import Model, memory_format
from benchmarks.files import SGD, Files, Job
from recaffe.formats.caffe.weights import read_weights

_HALVES = {"fp16": torch.float16, "bf16": torch.bfloat16}
_NORMS = nn.BatchNorm2d | nn.BatchNorm3d

Step = Callable[[], torch.Tensor]


def prepare(
    files: Files, job: Job, precision: str, channels_last: bool, compiled: bool
) -> Callable[[], dict[str, Engine]]:
    """Compiles. The function that it returns chooses cuDNN's algorithms, and needs an idle GPU."""
    layers = read_weights(files.caffemodel(job.name))
    weights = {layer.name: [np.array(blob.data) for blob in layer.blobs] for layer in layers}
    layout = memory_format(len(job.layers[0].shape), channels_last)
    model: Any = Model(job.layers, weights)
    if not job.train:
        model = _folded(model.eval()).to(_HALVES.get(precision))
    model = model.cuda().to(memory_format=layout)
    if compiled:
        model.compile()
    if job.train:
        steps = {"": _training_step(model, files, job, _HALVES.get(precision), layout)}
    else:
        arrays = on_gpu.inputs(files, job)
        places = {kind: torch.from_numpy(x).cuda() for kind, x in arrays.items()}
        dtype = _HALVES.get(precision, torch.float32)
        steps = {kind: _inference(model, x, dtype, layout, compiled) for kind, x in places.items()}
    _set_up_cudnn(precision, searches=False)
    first = {kind: step().float().cpu().numpy() for kind, step in steps.items()}
    torch.cuda.empty_cache()

    def finish() -> dict[str, Engine]:
        _set_up_cudnn(precision, searches=True)
        graphs = {kind: _Graph(step) for kind, step in steps.items()}
        if job.train:
            return {"": Engine(graphs[""].run, first[""])}
        return {kind: _staged(graph, arrays[kind], places[kind]) for kind, graph in graphs.items()}

    return finish


def _set_up_cudnn(precision: str, searches: bool) -> None:
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = precision == "tf32"
    # `deterministic` is in the key of PyTorch's cache of algorithms, so the search starts afresh.
    torch.backends.cudnn.benchmark, torch.backends.cudnn.deterministic = searches, not searches


def _folded(model: Any) -> Any:
    for index, (before, part) in enumerate(itertools.pairwise(list(model.parts))):
        if isinstance(part, _NORMS):
            is_transposed = getattr(before, "transposed", False)
            model.parts[index] = fuse_conv_bn_eval(before, part, is_transposed)
            model.parts[index + 1] = nn.Identity()
    return model


def _training_step(model: Any, files: Files, job: Job, half: Any, layout: Any) -> Step:
    images = torch.from_numpy(np.load(files.data(job))).cuda().contiguous(memory_format=layout)
    labels = torch.from_numpy(np.load(files.label(job))).long().cuda()
    optimiser = torch.optim.SGD(model.parameters(), **SGD, fused=True)  # type: ignore[arg-type]

    def step() -> torch.Tensor:
        optimiser.zero_grad()
        with torch.autocast("cuda", half, enabled=half is not None, cache_enabled=False):
            loss: Any = nn.functional.cross_entropy(model(images), labels)
        loss.backward()
        optimiser.step()
        return torch.detach(loss)

    return step


def _inference(model: Any, given: torch.Tensor, dtype: Any, layout: Any, compiled: bool) -> Step:
    def from_floats(x: torch.Tensor) -> torch.Tensor:
        return x.to(dtype, memory_format=layout)

    def from_bytes(x: torch.Tensor) -> torch.Tensor:
        return (x.permute(0, 3, 1, 2).to(dtype, memory_format=layout) - on_gpu.MEAN) * on_gpu.SCALE

    prepared: Any = from_floats
    if given.dtype == torch.uint8:
        prepared = torch.compile(from_bytes) if compiled else from_bytes

    def step() -> torch.Tensor:
        with torch.no_grad():
            return torch.softmax(model(prepared(given)), 1, torch.float32)

    return step


class _Graph:
    def __init__(self, step: Step) -> None:
        cuda: Any = torch.cuda
        # The graph holds the addresses of what `step` refers to, but does not keep it alive.
        self._step, self.graph, side = step, cuda.CUDAGraph(), cuda.Stream()
        side.wait_stream(cuda.current_stream())
        with cuda.stream(side):
            for _ in range(on_gpu.WARM_PASSES):
                step()
        cuda.synchronize()
        with cuda.graph(self.graph):
            self.output = step()

    def run(self, count: int) -> None:
        for _ in range(count):
            self.graph.replay()
        torch.cuda.synchronize()


def _staged(graph: _Graph, array: NDArray[Any], place: torch.Tensor) -> Engine:
    """From an ordinary array to a new one, through pinned memory that is kept."""
    pinned = functools.partial(torch.empty_like, device="cpu", pin_memory=True)
    sent, received = pinned(place), pinned(graph.output)

    def call() -> NDArray[Any]:
        place.copy_(sent.copy_(torch.from_numpy(array)), non_blocking=True)
        graph.graph.replay()
        received.copy_(graph.output, non_blocking=True)
        torch.cuda.synchronize()
        return received.numpy().copy()

    return on_gpu.repeated(call)
