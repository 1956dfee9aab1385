"""Transforms: what happens between the environment and the network, in both directions."""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn

from trimtab.errors import TrimtabError, did_you_mean
from trimtab.functional.moments import Moments
from trimtab.policies.distributions import finite_range
from trimtab.policies.joint import join
from trimtab.spaces.batches import bounds

Fields = dict[str, Tensor]
Spaces = dict[str, spaces.Space]

MAX_ONE_HOT = 100_000
# Wider bounds stand for "any value", and scaling by them would round all values to one.
WIDEST_PIXEL = 65_535


class Transform(nn.Module):
    """Override what you need; every method passes its input through by default.

    Data is a dict of batched tensors, one for each numeric leaf. A space that is not nested has one
    field, "observation" or "action". Buffers are saved with the policy and sent to workers.
    """

    def output_space(self, fields: Spaces) -> Spaces:
        """Declare what `forward` returns. Called once, first: create buffers here."""
        return fields

    def forward(self, fields: Fields) -> Fields:
        """Observations on their way to the network. Must change no state: see `summarize`."""
        return fields

    def action_space(self, fields: Spaces) -> Spaces:
        """Given the actions that `action` must return, declare those it takes."""
        return fields

    def action(self, fields: Fields) -> Fields:
        """Actions on their way to the environment."""
        return fields

    def inverse_action(self, fields: Fields) -> Fields:
        """The inverse of `action`. Only learning from recorded actions needs it."""
        if type(self).action is not Transform.action:
            raise TrimtabError(f"{type(self).__name__} needs inverse_action to learn from recorded actions.")
        return fields

    def summarize(self, fields: Fields) -> Any:
        """What there is to learn from one rollout's new observations, as arrays and JSON values."""
        return None

    def merge(self, summary: Any) -> None:
        """Add one summary to the buffers. Called between iterations, in worker order."""

    def arguments(self) -> dict[str, Any]:
        """The constructor's arguments, as JSON values. A resume with other values is refused."""
        return {}


def select(owner: Transform, wanted: Iterable[str] | None, fields: Spaces, usable: list[str]) -> list[str]:
    """The fields that the user named, or else all that the transform can use."""
    if wanted is None:
        return usable
    for name in wanted:
        if name not in usable:
            problem = f"cannot use the field '{name}'" if name in fields else f"found no field '{name}'"
            raise TrimtabError(
                f"{type(owner).__name__} {problem}.{did_you_mean(name, usable)} It can use: {usable}."
            )
    return list(wanted)


def names(fields: str | Iterable[str] | None) -> list[str] | None:
    if fields is None:
        return None
    return [fields] if isinstance(fields, str) else list(fields)


def _channels_last(shape: tuple[int, ...]) -> bool:
    return len(shape) >= 3 and shape[-1] < 8


class Stack(spaces.Box):
    """Frames of something other than an image, which may well have an image's shape."""


def _box_like(space: spaces.Space, low: float, high: float) -> spaces.Box:
    return (Stack if isinstance(space, Stack) else spaces.Box)(low, high, space.shape or ())


def is_image(space: spaces.Space) -> bool:
    """At least 8 × 8, and either bytes or with an axis for channels."""
    if not isinstance(space, spaces.Box) or isinstance(space, Stack):
        return False
    if len(space.shape) < (2 if space.dtype == np.uint8 else 3):
        return False
    return min(space.shape[-3:-1] if _channels_last(space.shape) else space.shape[-2:]) >= 8


def _vectors(fields: Spaces) -> list[str]:
    return [name for name, space in fields.items() if isinstance(space, spaces.Box) and not is_image(space)]


class Statistics(nn.Module):
    """Running moments as buffers, in float64 so that a large offset costs no precision."""

    count: Tensor
    mean: Tensor
    m2: Tensor
    inverse_std: Tensor

    def __init__(self, shape: tuple[int, ...]) -> None:
        super().__init__()
        self.register_buffer("count", torch.zeros((), dtype=torch.int64))
        self.register_buffer("mean", torch.zeros(shape, dtype=torch.float64))
        self.register_buffer("m2", torch.zeros(shape, dtype=torch.float64))
        self.register_buffer("inverse_std", torch.ones(shape, dtype=torch.float64))

    @property
    def moments(self) -> Moments:
        return Moments(int(self.count), self.mean.cpu().numpy().copy(), self.m2.cpu().numpy().copy())

    def add(self, new: Moments) -> None:
        if new.count:
            total = self.moments.merge(new)
            self.count.fill_(total.count)
            self.mean.copy_(torch.as_tensor(total.mean))
            self.m2.copy_(torch.as_tensor(total.m2))
            self.inverse_std.copy_(torch.as_tensor((total.variance + 1e-8) ** -0.5))


class Normalize(Transform):
    """(x - mean) / std over everything seen in training, clipped. By default, every Box but images."""

    def __init__(self, fields: str | Iterable[str] | None = None, clip: float = 10.0) -> None:
        super().__init__()
        self.wanted, self.clip = names(fields), clip

    def arguments(self) -> dict[str, Any]:
        return {"fields": self.wanted, "clip": self.clip}

    def output_space(self, fields: Spaces) -> Spaces:
        shapes = {
            name: fields[name].shape or () for name in select(self, self.wanted, fields, _vectors(fields))
        }
        self.statistics = {name: Statistics(shape) for name, shape in shapes.items()}
        self.registered = nn.ModuleList(self.statistics.values())
        return fields | {name: _box_like(fields[name], -self.clip, self.clip) for name in shapes}

    def forward(self, fields: Fields) -> Fields:
        return fields | {
            name: ((fields[name].double() - of.mean) * of.inverse_std).float().clamp(-self.clip, self.clip)
            for name, of in self.statistics.items()
        }

    def summarize(self, fields: Fields) -> Any:
        moments = [Moments.of(fields[name].cpu().numpy()) for name in self.statistics]
        return [(part.count, part.mean, part.m2) for part in moments]

    def merge(self, summary: Any) -> None:
        for statistics, moments in zip(self.statistics.values(), summary, strict=True):
            statistics.add(Moments(*moments))


class Clip(Transform):
    """Limit observations to [low, high]. By default, every Box but images."""

    def __init__(self, low: float, high: float, fields: str | Iterable[str] | None = None) -> None:
        super().__init__()
        if not low <= high:
            raise TrimtabError(f"Clip needs low <= high, not {low} and {high}.")
        self.low, self.high, self.wanted = low, high, names(fields)

    def arguments(self) -> dict[str, Any]:
        return {"low": self.low, "high": self.high, "fields": self.wanted}

    def output_space(self, fields: Spaces) -> Spaces:
        self.fields = select(self, self.wanted, fields, _vectors(fields))
        return fields | {name: _box_like(fields[name], self.low, self.high) for name in self.fields}

    def forward(self, fields: Fields) -> Fields:
        return fields | {name: fields[name].float().clamp(self.low, self.high) for name in self.fields}


class ScaleImages(Transform):
    """Images become float32 [channels, height, width], within [0, 1] if their bounds are finite."""

    def output_space(self, fields: Spaces) -> Spaces:
        self.images: dict[str, tuple[tuple[int, ...], float, float]] = {}
        scaled = {}
        for name, space in fields.items():
            if is_image(space):
                low, high = bounds(space)
                size = low.shape[-3:-1] if _channels_last(low.shape) else low.shape[-2:]
                shape = (low.size // math.prod(size), *size)
                bounded = (
                    finite_range(low, high)[0].all()
                    and 0 < float(high.max()) - float(low.min()) <= WIDEST_PIXEL
                )
                lowest, highest = (float(low.min()), float(high.max())) if bounded else (0.0, 1.0)
                self.images[name] = (shape, lowest, highest - lowest)
                scaled[name] = spaces.Box(0, 1, shape) if bounded else spaces.Box(-np.inf, np.inf, shape)
        return fields | scaled

    def forward(self, fields: Fields) -> Fields:
        fields = dict(fields)
        for name, (shape, lowest, width) in self.images.items():
            image = fields[name]
            if _channels_last(image.shape[1:]):
                image = image.movedim(-1, -3)
            fields[name] = (image.reshape(-1, *shape).float() - lowest) / width
        return fields


class OneHot(nn.Module):
    element: Tensor
    value: Tensor

    def __init__(self, name: str, space: spaces.Space) -> None:
        super().__init__()
        low, high = (np.ravel(bound).astype(np.int64) for bound in bounds(space))
        self.size = int((high - low + 1).sum())
        if self.size > MAX_ONE_HOT:
            raise TrimtabError(
                f"The field '{name}' would take {self.size:,} one-hot inputs, and the limit is "
                f"{MAX_ONE_HOT:,}. Describe it as a Box, or embed it in a Transform."
            )
        element = np.repeat(np.arange(len(low)), high - low + 1)
        value = np.concatenate([np.arange(a, b + 1) for a, b in zip(low, high, strict=True)])
        self.register_buffer("element", torch.from_numpy(element), persistent=False)
        self.register_buffer("value", torch.from_numpy(value), persistent=False)

    def forward(self, flat: Tensor) -> Tensor:
        return flat.long().index_select(-1, self.element) == self.value


class Flatten(Transform):
    """Join all but images into one float32 field, "vector", with discrete values one-hot.

    Fields in `keep` are flattened but stay apart, so that each gets an encoder of its own.
    """

    def __init__(self, keep: str | Iterable[str] = ()) -> None:
        super().__init__()
        self.keep = names(keep) or []

    def arguments(self) -> dict[str, Any]:
        return {"keep": self.keep}

    def output_space(self, fields: Spaces) -> Spaces:
        flat = {name: space for name, space in fields.items() if not is_image(space)}
        select(self, self.keep, fields, list(flat))
        self.one_hot = {
            name: OneHot(name, space)
            for name, space in flat.items()
            if isinstance(space, spaces.Discrete | spaces.MultiDiscrete)
        }
        self.registered = nn.ModuleList(self.one_hot.values())
        self.elements = {name: math.prod(space.shape or ()) for name, space in flat.items()}
        self.images = [name for name in fields if name not in flat]
        joined = "vector"
        while joined in self.keep + self.images:
            joined += "_"
        self.groups: dict[str, list[str]] = {}
        for name in flat:
            self.groups.setdefault(name if name in self.keep else joined, []).append(name)
        sizes = self.elements | {name: one_hot.size for name, one_hot in self.one_hot.items()}
        return {name: fields[name] for name in self.images} | {
            group: spaces.Box(-np.inf, np.inf, (sum(sizes[name] for name in members),))
            for group, members in self.groups.items()
        }

    def forward(self, fields: Fields) -> Fields:
        def flat(name: str) -> Tensor:
            values = fields[name].reshape(-1, self.elements[name])
            return (self.one_hot[name](values) if name in self.one_hot else values).float()

        images = {name: fields[name] for name in self.images}
        return images | {group: join(map(flat, members)) for group, members in self.groups.items()}


class Rescale(nn.Module):
    low: Tensor
    high: Tensor
    centre: Tensor
    half_width: Tensor

    def __init__(self, space: spaces.Box) -> None:
        super().__init__()
        bounded, centre, half_width = finite_range(space.low, space.high)
        self.whole = not np.issubdtype(space.dtype, np.floating)
        if self.whole:
            half_width = half_width + 0.5 * bounded  # The end values get as wide a share as the others.
        buffers = {"low": space.low, "high": space.high, "centre": centre, "half_width": half_width}
        for name, value in buffers.items():
            self.register_buffer(name, torch.tensor(np.asarray(value, np.float64)), persistent=False)
        limit = np.where(bounded, 1, np.inf).astype(np.float32)
        self.unit_space = spaces.Box(np.asarray(-limit), limit, space.shape)

    def forward(self, unit: Tensor) -> Tensor:
        value = self.centre + self.half_width * unit
        return (value.round() if self.whole else value).clamp(self.low, self.high)


class RescaleActions(Transform):
    """The network acts in [-1, 1] wherever a Box is bounded. Actions are clipped, and integers rounded."""

    def action_space(self, fields: Spaces) -> Spaces:
        self.boxes = {name: Rescale(space) for name, space in fields.items() if isinstance(space, spaces.Box)}
        self.registered = nn.ModuleList(self.boxes.values())
        return fields | {name: box.unit_space for name, box in self.boxes.items()}

    def action(self, fields: Fields) -> Fields:
        return fields | {name: box(fields[name]) for name, box in self.boxes.items()}

    def inverse_action(self, fields: Fields) -> Fields:
        return fields | {
            name: (fields[name] - box.centre) / box.half_width.clamp(min=1e-30)
            for name, box in self.boxes.items()
        }
