"""Replay: a store of transitions, and the samplers that choose among them."""

from trimtab.replay.buffer import ReplayBuffer
from trimtab.replay.samplers import Prioritized, Slices, Uniform, WithoutReplacement

__all__ = ["Prioritized", "ReplayBuffer", "Slices", "Uniform", "WithoutReplacement"]
