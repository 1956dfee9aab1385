"""Networks: an encoder for each input, a body, an optional memory, and a head for each output."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

import torch
from gymnasium import spaces
from torch import Tensor, nn

from trimtab.errors import TrimtabError
from trimtab.policies.distributions import Distribution, Normal
from trimtab.policies.joint import ContinuousKind, DiscreteKind, Joint, join
from trimtab.policies.pipeline import example
from trimtab.policies.transforms import Fields, Spaces, is_image

Activation = Literal["tanh", "relu", "elu", "silu"]
ACTIVATIONS = {"tanh": nn.Tanh, "relu": nn.ReLU, "elu": nn.ELU, "silu": nn.SiLU}
NetworkFactory = Callable[[spaces.Space], nn.Module]


@dataclass(frozen=True)
class Architecture:
    """All that is needed, with the spaces and transforms, to build a policy again."""

    hidden: tuple[int, ...] = (64, 64)
    activation: Activation = "tanh"
    network: NetworkFactory | None = None
    memory: Literal["gru", "lstm"] | None = None
    memory_size: int = 64
    critic: Literal["separate", "shared"] | None = None
    dueling: bool = False
    discrete: DiscreteKind = "categorical"
    continuous: ContinuousKind = "normal"
    # A Normal's log standard deviation starts here as a free parameter; None makes it an output.
    log_std: float | None = 0.0
    # Orthogonal weights and a near-zero action head, as policy gradients prefer; else PyTorch's own.
    orthogonal: bool = True


def mlp(inputs: int, hidden: Sequence[int], activation: Activation) -> nn.Sequential:
    layers: list[nn.Module] = []
    for width in hidden:
        layers += [nn.Linear(inputs, width), ACTIVATIONS[activation]()]
        inputs = width
    return nn.Sequential(*layers)


def convolutions(shape: tuple[int, ...], padded: bool = True) -> tuple[nn.Sequential, int]:
    """The network of Mnih et al. (2015), or a smaller one for images it cannot take; and its width."""
    channels, height, width = shape
    large = min(height, width) >= 36
    layers: list[nn.Module] = []
    # Strides that do not come out even would never reach the last rows and columns.
    least, step = (36, 8) if large else (5, 2)
    rows, columns = (max(least - side, (least - side) % step) for side in (height, width))
    if padded and (rows or columns):
        layers.append(nn.ZeroPad2d((0, columns, 0, rows)))
        height, width = height + rows, width + columns
    for outputs, size, stride in [(32, 8, 4), (64, 4, 2), (64, 3, 1)] if large else [(16, 3, 1), (32, 3, 2)]:
        layers += [nn.Conv2d(channels, outputs, size, stride), nn.ReLU()]
        channels, height, width = outputs, (height - size) // stride + 1, (width - size) // stride + 1
    features = 512 if large else 128
    flat = nn.Linear(channels * height * width, features)
    return nn.Sequential(*layers, nn.Flatten(), flat, nn.ReLU()), features


def _orthogonal(module: nn.Module, gain: float) -> None:
    for layer in module.modules():
        if isinstance(layer, nn.Linear | nn.Conv2d):
            nn.init.orthogonal_(layer.weight, gain)
            if layer.bias is not None:
                nn.init.zeros_(layer.bias)


class Features(nn.Module):
    """From encoded fields to a vector of `size` features, by the user's network or the default one."""

    def __init__(self, fields: Spaces, architecture: Architecture) -> None:
        super().__init__()
        self.names = list(fields)
        self.encoders = nn.ModuleList()
        if architecture.network is not None:
            self.body, self.size = self._users(architecture.network, fields)
            return
        vectors = sum(not is_image(space) for space in fields.values())
        width = 0
        for space in fields.values():
            shape = space.shape or ()
            if is_image(space):
                encoder, size = convolutions(shape, getattr(space, "padded", True))
            else:
                own = architecture.hidden[:1] if vectors > 1 else ()
                encoder, size = mlp(shape[0], own, architecture.activation), (*shape, *own)[-1]
            self.encoders.append(encoder)
            width += size
        self.body = mlp(width, architecture.hidden, architecture.activation)
        self.size = (width, *architecture.hidden)[-1]
        if architecture.orthogonal:
            _orthogonal(self, math.sqrt(2))

    def _users(self, factory: NetworkFactory, fields: Spaces) -> tuple[nn.Module, int]:
        space = fields[self.names[0]] if len(fields) == 1 else spaces.Dict(fields)
        if isinstance(factory, nn.Module):
            raise TrimtabError("network takes a function that makes a new module: lambda space: MyModule().")
        body = factory(space)
        if not isinstance(body, nn.Module):
            raise TrimtabError(f"network must return an nn.Module, not {type(body).__name__}.")
        try:
            with torch.no_grad():
                features = body.eval()(self._argument(example(fields, 2)))
        except (RuntimeError, TypeError, KeyError) as error:
            raise TrimtabError(f"Your network failed on a batch from {space}: {error}") from error
        if not isinstance(features, Tensor) or features.ndim != 2 or len(features) != 2:
            found = tuple(features.shape) if isinstance(features, Tensor) else type(features).__name__
            raise TrimtabError(
                f"Your network must return [batch, features]; for a batch of 2 it gave {found}."
            )
        return body, features.shape[1]

    def _argument(self, fields: Fields) -> Tensor | Fields:
        return fields[self.names[0]] if len(self.names) == 1 else fields

    def forward(self, fields: Fields) -> Tensor:
        if not self.encoders:
            return self.body(self._argument(fields))
        encoded = (encoder(fields[name]) for name, encoder in zip(self.names, self.encoders, strict=True))
        return self.body(join(encoded))


class Memory(nn.Module):
    """A GRU or LSTM cell whose whole state is one vector of `state_size`."""

    def __init__(self, kind: str, inputs: int, size: int) -> None:
        super().__init__()
        self.cell = (nn.LSTMCell if kind == "lstm" else nn.GRUCell)(inputs, size)
        self.state_size = 2 * size if kind == "lstm" else size

    def forward(self, features: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        if isinstance(self.cell, nn.GRUCell):
            state = self.cell(features, state)
            return state, state
        output, carry = self.cell(features, state.chunk(2, -1))
        return output, torch.cat([output, carry], -1)


def unroll(
    cell: Callable[[Tensor, Tensor], tuple[Tensor, Tensor]], inputs: Tensor, state: Tensor, ended: Tensor
) -> tuple[Tensor, Tensor]:
    """Run a cell over inputs [T, B, ...], clearing its state after each step where `ended` [T, B] is set."""
    outputs = []
    for step, keep in zip(inputs.unbind(), (~ended).unsqueeze(-1).unbind(), strict=True):
        output, state = cell(step, state)
        state = state * keep
        outputs.append(output)
    return torch.stack(outputs), state


class Torso(nn.Module):
    """Features, then the memory if there is one."""

    def __init__(self, fields: Spaces, architecture: Architecture) -> None:
        super().__init__()
        self.features = Features(fields, architecture)
        kind, size = architecture.memory, architecture.memory_size
        self.memory = Memory(kind, self.features.size, size) if kind else None
        self.size = size if kind else self.features.size

    def forward(
        self, fields: Fields, state: Tensor | None, ended: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        features = self.features(fields)
        if self.memory is None or state is None:
            return features, None
        if ended is None:
            return self.memory(features, state)
        outputs, state = unroll(self.memory, features.unflatten(0, ended.shape), state, ended)
        return outputs.flatten(0, 1), state


class Head(nn.Module):
    """From features to the outputs of one action leaf's distribution."""

    def __init__(self, features: int, distribution: Distribution, architecture: Architecture) -> None:
        super().__init__()
        size = distribution.output_size
        self.normal = isinstance(distribution, Normal)
        self.log_std = None
        if self.normal and architecture.log_std is not None:
            size //= 2
            self.log_std = nn.Parameter(torch.full((size,), float(architecture.log_std)))
        self.linear = nn.Linear(features, size)
        self.baseline = nn.Linear(features, 1) if architecture.dueling else None
        if architecture.orthogonal:
            _orthogonal(self.linear, 0.01)

    def forward(self, features: Tensor) -> Tensor:
        outputs = self.linear(features)
        if self.baseline is not None:
            return self.baseline(features) + outputs - outputs.mean(-1, keepdim=True)
        if self.log_std is not None:
            return torch.cat([outputs, self.log_std.expand_as(outputs)], -1)
        if self.normal:
            mean, log_std = outputs.chunk(2, -1)
            return torch.cat([mean, log_std.clamp(-20, 2)], -1)
        return outputs


class Network(nn.Module):
    """The actor, and the state-value critic of the algorithms that have one.

    A separate critic with a memory keeps its state beside the actor's, and acting advances both.
    """

    def __init__(self, fields: Spaces, distribution: Joint, architecture: Architecture) -> None:
        super().__init__()
        self.actor = Torso(fields, architecture)
        self.heads = nn.ModuleList(Head(self.actor.size, part, architecture) for part in distribution.parts)
        self.critic = Torso(fields, architecture) if architecture.critic == "separate" else None
        self.value = nn.Linear((self.critic or self.actor).size, 1) if architecture.critic else None
        if self.value is not None and architecture.orthogonal:
            _orthogonal(self.value, 1.0)
        self.state_size = sum(part.state_size for part in self.modules() if isinstance(part, Memory))

    def _states(self, state: Tensor | None) -> Sequence[Tensor | None]:
        return (state, state) if state is None or self.critic is None else state.chunk(2, -1)

    def forward(self, fields: Fields, state: Tensor | None = None) -> tuple[Tensor, Tensor | None]:
        """One step: the distribution's outputs, not yet masked, and the next state."""
        actor_state, critic_state = self._states(state)
        features, state = self.actor(fields, actor_state, None)
        if state is not None and self.critic is not None:
            state = torch.cat([state, self.critic(fields, critic_state, None)[1]], -1)
        return join(head(features) for head in self.heads), state

    def values(self, fields: Fields, state: Tensor | None = None) -> Tensor:
        assert self.value is not None
        return self.value((self.critic or self.actor)(fields, self._states(state)[1], None)[0]).squeeze(-1)

    def evaluate(
        self, fields: Fields, state: Tensor | None = None, ended: Tensor | None = None
    ) -> tuple[Tensor, Tensor | None]:
        """Outputs and values. With `ended` [T, B], the rows are sequences, time-major, from `state`."""
        actor_state, critic_state = self._states(state)
        features = self.actor(fields, actor_state, ended)[0]
        outputs = join(head(features) for head in self.heads)
        if self.critic is not None:
            features = self.critic(fields, critic_state, ended)[0]
        return outputs, None if self.value is None else self.value(features).squeeze(-1)
