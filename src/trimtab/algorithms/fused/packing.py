"""Which policies the kernels cover, and a policy's parameters in the layout that they read."""

import math
from typing import Any

import numpy as np
from torch import Tensor, nn

from trimtab.algorithms.fused.matmul import COLUMNS, ROWS, config
from trimtab.algorithms.fused.mlp import CHUNK
from trimtab.policies.distributions import Categorical, Normal
from trimtab.policies.joint import Joint
from trimtab.policies.pipeline import BUILT_IN
from trimtab.policies.policy import Policy
from trimtab.policies.transforms import Flatten, Normalize, RescaleActions, ScaleImages

# Larger layers spend their time in matrix products, where fusing gains nothing and PyTorch can use threads.
MAX_LAYER_SIZE = 512 * 512


def covers(policy: Policy) -> bool:
    """Default transforms and MLPs, and one Discrete, MultiDiscrete or Box action."""
    architecture, transforms, parts = policy.architecture, policy.transforms, policy.distribution.parts
    kinds = [type(step) for step in transforms.stateless if type(step) not in (ScaleImages, RescaleActions)]
    choosers = parts[0].parts if type(parts[0]) is Joint else parts
    return (
        policy.device.type == "cpu"
        and not config.DISABLE_JIT
        and kinds in ([Flatten], [Normalize, Flatten])
        and all(type(step) in BUILT_IN.values() for step in transforms)
        and len(transforms.find(RescaleActions)) == 1
        and len(transforms.output_spaces) == 1
        and not (policy.convolutional or policy.recurrent or architecture.network or architecture.dueling)
        and architecture.head_width == 1
        and not (architecture.normalization or architecture.noisy)
        and architecture.critic_network is None
        and architecture.activation in ("tanh", "relu")
        and architecture.log_std is not None
        and len(parts) == 1
        and {type(part) for part in choosers} in ({Categorical}, {Normal})
        and all(p.numel() <= MAX_LAYER_SIZE and p.element_size() == 4 for p in policy.parameters())
    )


class Packed:
    """A padded copy of the actor's weights, and if asked the critic's, with room for a chunk's activations.

    A Normal's log standard deviations are the biases of further outputs, whose weights stay zero.
    """

    def __init__(self, policy: Policy, with_critic: bool = False) -> None:
        network = policy.network
        head = network.get_submodule("heads.0")
        self.relu = policy.architecture.activation == "relu"
        self.choices = np.array(policy.distribution.choice_sizes(), np.int64)
        self.positions: dict[Tensor, np.ndarray] = {}
        self.size = 0
        self.actor = self._place(network.actor, head.linear, head.log_std)
        tables = [self.actor]
        if with_critic:
            self.critic = self._place(network.critic, network.value)
            tables.append(self.critic)
        self.weights = aligned_zeros(self.size)
        self.activations = aligned_zeros(len(self.actor) + 1, CHUNK * int(np.max(tables, (0, 1))[1:].max()))

    def _place(self, torso: Any, last: Any, log_std: Any = None) -> np.ndarray:
        """Give an MLP's parameters their positions, and return its table of layers."""
        linears = [layer for layer in torso.features.body if isinstance(layer, nn.Linear)] + [last]
        layers, inputs = [], _padded(linears[0].in_features, ROWS)
        for linear in linears:
            units = linear.out_features
            outputs = 2 * units if linear is last and log_std is not None else units
            width = _padded(outputs, COLUMNS)
            block = self.size + np.arange((inputs + 1) * width).reshape(-1, width)
            self.positions[linear.weight] = block[: linear.in_features, :units].T.ravel()
            self.positions[linear.bias] = block[-1, :units]
            layers.append((self.size, inputs, _padded(outputs, ROWS), width))
            self.size, inputs = self.size + block.size, width
        if log_std is not None:
            self.positions[log_std] = block[-1, units:outputs]
        return np.array(layers, np.int64)

    def refresh(self) -> None:
        """Copy the policy's present weights."""
        for parameter, positions in self.positions.items():
            self.weights[positions] = parameter.detach().numpy().ravel()


def aligned_zeros(*shape: int) -> np.ndarray:
    """float32 zeros that start on a cache line, so that no vector straddles two."""
    size = math.prod(shape)
    memory = np.zeros(size + 16, np.float32)
    return memory[-memory.ctypes.data % 64 // 4 :][:size].reshape(shape)


def _padded(size: int, multiple: int) -> int:
    return size + -size % multiple
