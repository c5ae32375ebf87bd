"""Padding and reordering, as convolutions whose weights are ones and zeros."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Sequence

import numpy as np

from recaffe.convert.bvlc.rules import Rule, along_axis, rewrites, with_margins
from recaffe.formats.draft.arithmetic import add
from recaffe.formats.draft.arranging import permute, reshape
from recaffe.formats.draft.model import Draft, NoExactForm, Step, Value
from recaffe.formats.draft.windows import convolve, window_of
from recaffe.graph.ops import Shape
from recaffe.layers.imported.arrange import padding_sources

# Exchanging two axes takes a square of weights, whose side is the shorter of them.
_LONGEST_EXCHANGE = 4096


@rewrites("Pad")
def pad(draft: Draft, step: Step) -> Value:
    (x,), settings = step.bottoms, step.definition.pad_param
    margins = list(zip(settings.before, settings.after, strict=True))
    if any(margins[0]):
        raise NoExactForm("it pads the batch")
    y = x
    if settings.mode != settings.CONSTANT:
        for axis, n in enumerate(x.shape):
            y = along_axis(draft, y, axis, np.eye(n)[padding_sources(settings, axis, n)])
        return y
    y = along_axis(draft, y, 1, np.pad(np.eye(x.shape[1]), (margins[1], (0, 0))))
    y = with_margins(draft, y, settings.before[2:], settings.after[2:])
    if not settings.value:
        return y
    first = next((axis for axis, margin in enumerate(margins) if any(margin)), 1)
    border = np.pad(np.zeros(x.shape[first:]), margins[first:], constant_values=settings.value)
    return add(draft, y, border)


@rewrites("ShuffleChannel")
def shuffle_channel(draft: Draft, step: Step) -> Value:
    (x,), groups = step.bottoms, step.definition.shuffle_channel_param.group
    order = np.arange(x.shape[1]).reshape(groups, -1).T.reshape(-1)
    return along_axis(draft, x, 1, np.eye(len(order))[order])


@rewrites("PixelShuffle")
def pixel_shuffle(draft: Draft, step: Step) -> Value:
    (n, c, h, w), r = step.bottoms[0].shape, step.definition.pixel_shuffle_param.upscale_factor
    return _regrouped(draft, step, (n, c // r**2, r, r, h, w), (0, 1, 4, 2, 5, 3))


@rewrites("Reorg")
def reorg(draft: Draft, step: Step) -> Value:
    (n, c, h, w), s = step.bottoms[0].shape, step.definition.reorg_param.stride
    if step.definition.reorg_param.reverse:
        return _regrouped(draft, step, (n, s, s, c // s**2, h, w), (0, 3, 4, 1, 5, 2))
    return _regrouped(draft, step, (n, c // s**2, h, s, w, s), (0, 3, 5, 1, 2, 4))


def _regrouped(draft: Draft, step: Step, parts: Shape, order: Shape) -> Value:
    (x,), (y,) = step.bottoms, step.tops
    if rule := _as_convolution(x, parts, order, y.shape):
        return rule(draft, step)
    return reshape(draft, permute(draft, reshape(draft, x, parts), order), y.shape)


def _as_convolution(x: Value, parts: Shape, order: Sequence[int], shape: Shape) -> Rule | None:
    """One layer for a reshape, permute and reshape that trades channels for blocks of pixels."""
    if x.ndim != 4 or len(shape) != 4 or x.shape[0] != shape[0]:
        return None
    sources = np.arange(math.prod(shape)).reshape(parts).transpose(order).reshape(shape)
    enlarges = shape[2] > x.shape[2]
    fine, coarse = (shape, x.shape) if enlarges else (x.shape, shape)
    if enlarges:
        sources = np.argsort(sources, None).reshape(coarse)
    down, across = fine[2] // coarse[2], fine[3] // coarse[3]
    if (coarse[2] * down, coarse[3] * across) != fine[2:]:
        return None
    # What each of the first block's values becomes must hold for every other block.
    blocks = np.arange(math.prod(fine)).reshape(*fine[:2], coarse[2], down, coarse[3], across)
    blocks = blocks.transpose(0, 1, 3, 5, 2, 4).reshape(coarse)
    selection = sources[0, :, 0, 0, None] == blocks[0, :, 0, 0]
    if (blocks[:, selection.argmax(1)] != sources).any():
        return None
    kernels, window = selection.reshape(-1, fine[1], down, across), window_of(*[(down, across)] * 2)
    return lambda draft, _: convolve(draft, x, [kernels], window, transposed=enlarges, frozen=True)


def rule_across_layers(
    step: Step, producers: Mapping[Value, Step], allowed: Collection[str]
) -> Rule | None:
    """One convolution for this step and those before it, where that is simpler than each alone."""
    before = producers.get(step.bottoms[0]) if len(step.bottoms) == 1 else None
    if before is None or before.definition.type in allowed:
        return None
    if (before.definition.type, step.definition.type) != ("Permute", "Reshape"):
        return None
    first = producers[before.bottoms[0]]
    if first.definition.type != "Reshape":
        return None
    return _as_convolution(
        first.bottoms[0], first.tops[0].shape, _order(before), step.tops[0].shape
    )


def _order(step: Step) -> list[int]:
    named = list(step.definition.permute_param.order)
    return named + [axis for axis in range(step.tops[0].ndim) if axis not in named]


@rewrites("Permute")
def permutation(draft: Draft, step: Step) -> Value:
    """Each run of axes in turn changes places with those that stand before it."""
    (x,), order = step.bottoms, _order(step)
    sizes, now = x.shape, sorted(order)
    if order[:1] != now[:1]:
        # What follows holds for this batch size alone, so another must fail here.
        x = draft.add("Split", [draft.add("Reshape", [x], shape={"dim": sizes})])
    for place, axis in enumerate(order):
        start = stop = now.index(axis)
        while stop < len(now) and now[stop] == order[place + stop - start]:
            stop += 1
        groups = now[:place], now[place:start], now[start:stop], now[stop:]
        x = _exchange(draft, x, *(math.prod(sizes[a] for a in group) for group in groups))
        now = groups[0] + groups[2] + groups[1] + groups[3]
    return reshape(draft, x, step.tops[0].shape)


def _exchange(draft: Draft, x: Value, outer: int, a: int, b: int, inner: int) -> Value:
    """x's values, from the order (outer, a, b, inner) to (outer, b, a, inner)."""
    side = min(a, b)
    if side == 1:
        return x
    if side > _LONGEST_EXCHANGE:
        raise NoExactForm(f"exchanging axes of {a} and {b} would take {side * side:,} weights")
    kernels, window = np.eye(side).reshape(side, 1, side, 1), window_of((side, 1), (side, 1))
    x = reshape(draft, x, (outer, 1, a * b, inner) if b <= a else (outer, a, b, inner))
    return convolve(draft, x, [kernels], window, transposed=b > a, frozen=True)
