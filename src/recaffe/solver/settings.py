"""Reading a solver's settings, and checking all of them before any work is done."""

from __future__ import annotations

import copy
import difflib
import logging
import math
import os
from collections.abc import Collection
from pathlib import Path

from recaffe.errors import DefinitionError
from recaffe.formats.caffe.extensions import unsupported_fields
from recaffe.formats.caffe.prototxt import read_solver
from recaffe.formats.caffe.schema import Message, pb
from recaffe.formats.caffe.upgrade import upgrade_solver
from recaffe.formats.files import PathLike
from recaffe.layers.detection.evaluate import AP_VERSIONS
from recaffe.net.wiring.wired_layer import errors_at
from recaffe.solver.rates import DECAY_POLICIES, MOMENTUM_POLICIES, POLICIES
from recaffe.solver.rules import RULES

logger = logging.getLogger(__name__)

_TRAIN_NET_FIELDS = ("net", "net_param", "train_net", "train_net_param")
_INLINE_NET_FIELDS = ("net_param", "train_net_param", "test_net_param")
_LEAST = {
    "average_loss": 1,
    "iter_size": 1,
    "display": 0,
    "max_iter": 0,
    "snapshot": 0,
    "test_interval": 0,
    "min_lr": 0,
    "warmup_iter": 0,
    "warmup_start_lr": 0,
    "momentum_power": 0,
    "weight_decay_power": 0,
}


def load_settings(
    definition: PathLike | Message, origin: str, solver_type: str | None = None
) -> Message:
    """A checked copy of the settings, with `snapshot_prefix` made whole."""
    if isinstance(definition, str | os.PathLike):
        settings = read_solver(definition)
    else:
        # Through bytes, so that pycaffe's own message class will do too.
        settings = pb.SolverParameter.FromString(definition.SerializeToString())
        upgrade_solver(settings, origin)
    if solver_type:
        if settings.HasField("type") and settings.type != solver_type:
            logger.warning(
                "%s asks for %s, but %sSolver runs %s. Use get_solver to follow the file.",
                *(origin, settings.type, solver_type, solver_type),
            )
        settings.type = solver_type
    with errors_at(origin):
        _check_general(settings)
        _check_nets(settings)
        _check_rule(settings, origin)
        _check_policy(settings, origin)
        _check_fork_policies(settings)
    settings.snapshot_prefix = _snapshot_prefix(settings, Path(origin))
    return settings


def _check_general(settings: Message) -> None:
    # Each net answers for itself when it is built.
    own = copy.deepcopy(settings)
    for field in _INLINE_NET_FIELDS:
        own.ClearField(field)
    if refused := unsupported_fields(own):
        raise DefinitionError(f"{', '.join(refused)} is not supported; remove it")
    _check_choice("eval_type", settings.eval_type, ("classification", "detection"))
    _check_choice("ap_version", settings.ap_version, AP_VERSIONS)
    for field, least in _LEAST.items():
        if (value := getattr(settings, field)) < least:
            raise DefinitionError(f"{field} is {value}; it must be {least} or more")
    for field, value in own.ListFields():
        if isinstance(value, float) and not math.isfinite(value):
            raise DefinitionError(f"{field.name} is {value}; give a finite number")


def _check_nets(settings: Message) -> None:
    given = [field for field in _TRAIN_NET_FIELDS if settings.HasField(field)]
    if len(given) != 1:
        found = f"it has {' and '.join(given)}" if given else "it names no net to train"
        raise DefinitionError(f"{found}; give exactly one of {', '.join(_TRAIN_NET_FIELDS)}")
    if settings.HasField("test_interval") and not settings.test_interval and "train" in given[0]:
        # C3D's solvers turn testing off so, and leave test_iter in.
        del settings.test_iter[len(settings.test_net) + len(settings.test_net_param) :]
    named, count = len(settings.test_net) + len(settings.test_net_param), len(settings.test_iter)
    if count < named or (count > named and given[0].startswith("train")):
        raise DefinitionError(
            f"it has {named} test net(s) but {count} test_iter; give one test_iter for each"
        )
    if len(settings.test_state) not in (0, count):
        raise DefinitionError(f"give one test_state for each of the {count} test_iter, or none")
    if min(settings.test_iter, default=0) < 0:
        raise DefinitionError("test_iter must be 0 or more")
    if count and not settings.test_interval:
        raise DefinitionError("it has test_iter but no test_interval; add one, or remove test_iter")


def _check_rule(settings: Message, origin: str) -> None:
    _check_choice("type", settings.type, RULES)
    _check_choice("regularization_type", settings.regularization_type, ("L1", "L2"))
    kind = settings.type
    if kind in ("AdaGrad", "RMSProp") and settings.momentum:
        raise DefinitionError(f"{kind} takes no momentum; remove it")
    for field in {"RMSProp": ["rms_decay"], "Adam": ["momentum", "momentum2"]}.get(kind, ()):
        if not 0 <= (value := getattr(settings, field)) < 1:
            raise DefinitionError(f"{field} is {value:g}; it must be at least 0 and below 1")
    if kind == "Adam" and not settings.HasField("momentum"):
        logger.warning(
            "%s: Adam's first decay rate is `momentum`, which is not set and so is 0. "
            "The usual value is 0.9.",
            origin,
        )


def _check_policy(settings: Message, origin: str) -> None:
    name = settings.lr_policy
    _check_choice("lr_policy", name, POLICIES)
    present = {field.name for field, _ in settings.ListFields()}
    if name == "multifixed" and not 0 < len(settings.stagelr) == len(settings.stageiter):
        raise DefinitionError('lr_policy "multifixed" needs a stageiter for each stagelr')
    for field in ("base_lr", *POLICIES[name].fields)[name == "multifixed" :]:
        value = getattr(settings, field)
        if field in ("stepsize", "max_iter") and value <= 0:
            raise DefinitionError(f'lr_policy "{name}" needs a {field} above 0')
        # A sigmoid falls only if its gamma is negative.
        unsigned = (field, name) == ("power", "poly") or (field == "gamma" and name != "sigmoid")
        if unsigned and value < 0:
            raise DefinitionError(f'lr_policy "{name}" needs a {field} of 0 or more')
        if field not in present:
            logger.warning('%s: lr_policy "%s" uses %s, which is not set.', origin, name, field)
    if name == "multistep" and list(settings.stepvalue) != sorted(settings.stepvalue):
        logger.warning("%s: each stepvalue waits for the one before; put them in order.", origin)


def _check_fork_policies(settings: Message) -> None:
    _check_choice("larc_policy", settings.larc_policy, ("scale", "clip"))
    _check_choice("momentum_policy", settings.momentum_policy, MOMENTUM_POLICIES)
    _check_choice("weight_decay_policy", settings.weight_decay_policy, DECAY_POLICIES)
    if "poly" in (settings.momentum_policy, settings.weight_decay_policy) and not settings.max_iter:
        raise DefinitionError('a "poly" policy needs a max_iter above 0')
    for pair in (("larc", "local_lr_auto"), ("warmup_iter", "rampup_interval")):
        if all(getattr(settings, field) for field in pair):
            raise DefinitionError(f"give {' or '.join(pair)}, but not both")
    adapts = settings.larc or settings.local_lr_auto or settings.momentum_policy != "fixed"
    if adapts and settings.type != "SGD":
        raise DefinitionError('larc, local_lr_auto and momentum_policy need type: "SGD"')
    if settings.lr_policy == "poly" and settings.min_lr > settings.base_lr > 0:
        raise DefinitionError("min_lr is above base_lr")


def _check_choice(field: str, value: str, choices: Collection[str]) -> None:
    if value in choices:
        return
    spellings = {choice.lower(): choice for choice in choices}
    nearest = difflib.get_close_matches(value.lower(), spellings, 1)
    found = f'there is no {field} "{value}"' if value else f"{field} is not set"
    advice = f'did you mean "{spellings[nearest[0]]}"? Choose' if nearest else "choose"
    raise DefinitionError(f"{found}; {advice} one of {', '.join(choices)}")


def _snapshot_prefix(settings: Message, origin: Path) -> str:
    prefix: str = settings.snapshot_prefix
    if not settings.HasField("snapshot_prefix"):
        return os.path.splitext(origin)[0]
    if prefix.endswith(("/", os.sep)) or os.path.isdir(prefix):
        return os.path.join(prefix, origin.stem)
    return prefix
