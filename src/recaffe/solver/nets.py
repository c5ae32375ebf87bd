"""Building a solver's nets, and warning of what will go wrong with them silently."""

from __future__ import annotations

import copy
import logging
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from recaffe.formats.caffe.schema import Message, pb
from recaffe.formats.files import locate
from recaffe.formats.readers import read_model
from recaffe.layers.data.source import SourceLayer
from recaffe.net import seeds
from recaffe.net.net import Net
from recaffe.net.wiring.oddities import on_empty_statistics

logger = logging.getLogger(__name__)


def build_nets(settings: Message, origin: str, new_net: Callable[..., Net]) -> list[Net]:
    """The train net and then the test nets, with the solver's `weights` loaded and shared."""
    seeded = settings.random_seed >= 0
    seed = np.random.SeedSequence(settings.random_seed) if seeded else seeds.next_seed()
    weights = [
        locate(name.strip(), Path(origin), "weights file")
        for names in settings.weights
        for name in names.split(",")
        if name.strip()
    ]
    nets: list[Net] = []
    for definition, source in _definitions(settings, origin):
        net = new_net(definition, origin=source, seed=seed.spawn(1)[0])
        trained = {wired.name for wired in nets[0].layers} if nets else set()
        if not nets or any(wired.weights and wired.name not in trained for wired in net.layers):
            for path in weights:
                logger.info("Finetuning from %s", path)
                net.load_weights(path)
        if nets:
            net.share_weights_with(nets[0])
            warn_of_coverage(net, settings.test_iter[len(nets) - 1], "test_iter")
        nets.append(net)
    return nets


def sources(net: Net) -> list[SourceLayer]:
    return [wired.layer for wired in net.layers if isinstance(wired.layer, SourceLayer)]


def batch_size(net: Net) -> int:
    """The samples in one pass: the first axis of the net's first blob."""
    return next((blob.shape[0] for blob in net.blobs.values() if blob.shape), 1)


def warn_of_coverage(net: Net, batches: int, setting: str) -> None:
    for layer in sources(net):
        records, size = layer.record_count, layer.batch_size
        if batches * size == records:
            continue
        if records % size:
            advice = f"Choose a batch_size that divides {records} to count each once."
        else:
            advice = f"Set {setting} to {records // size} to count each once."
        logger.warning(
            "A test reads %d batches of %d from layer %r, which is %.4g%% of its %d records. %s",
            *(batches, size, layer.name, 100 * batches * size / records, records, advice),
        )


def warn_of_zero_weights(net: Net) -> None:
    """Warn of weights and statistics that were left at zero.

    Call it when training starts, since until then weights may yet be loaded.
    """
    if message := on_empty_statistics(net.layers):
        logger.warning("%s: %s", net.origin, message)
    names = [
        repr(wired.name)
        for wired in net.layers
        if wired.weights
        and wired.weight_gradients[0]
        and _lacks_filler(wired.definition)
        and not wired.weights[0].read().any()
    ]
    if names:
        logger.warning(
            "%s: with no weight_filler, the weights of %s start at zero, from where hidden layers "
            'never learn. Add weight_filler { type: "xavier" }.',
            *(net.origin, ", ".join(names)),
        )


def _lacks_filler(layer: Message) -> bool:
    return any(
        field.message_type
        and "weight_filler" in field.message_type.fields_by_name
        and not value.HasField("weight_filler")
        for field, value in layer.ListFields()
    )


def _definitions(settings: Message, origin: str) -> Iterator[tuple[Message, str]]:
    """Each net in its own state, with the name of the file that it came from."""

    def read(name: str) -> tuple[Message, str]:
        path = locate(name, Path(origin), "net definition")
        return read_model(path).definition, str(path)

    if settings.HasField("net") or settings.HasField("train_net"):
        train = read(settings.net or settings.train_net)
    else:
        inline = "net_param" if settings.HasField("net_param") else "train_net_param"
        train = getattr(settings, inline), origin
    tests = [(net, origin) for net in settings.test_net_param] + [*map(read, settings.test_net)]
    tests += [train] * (len(settings.test_iter) - len(tests))

    logger.info("Creating training net from %s", train[1])
    yield _in_state(train[0], pb.TRAIN, settings.train_state), train[1]
    for index, (definition, source) in enumerate(tests):
        logger.info("Creating test net (#%d) from %s", index, source)
        state = settings.test_state[index] if settings.test_state else pb.NetState()
        yield _in_state(definition, pb.TEST, state), source


def _in_state(definition: Message, phase: int, override: Message) -> Message:
    definition = copy.deepcopy(definition)
    if not definition.state.HasField("phase"):
        definition.state.phase = phase
    definition.state.MergeFrom(override)
    return definition
