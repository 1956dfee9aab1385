"""Replay: a store of transitions, and the samplers that choose among them."""

from trimtab.replay.buffer import ReplayBuffer
from trimtab.replay.ring import Batch
from trimtab.replay.samplers import Prioritized, Slices, Uniform, WithoutReplacement

__all__ = ["Batch", "Prioritized", "ReplayBuffer", "Slices", "Uniform", "WithoutReplacement"]
