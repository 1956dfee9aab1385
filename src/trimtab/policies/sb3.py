"""A Stable-Baselines3 model as a policy of trimtab's default networks, which computes the same.

Where the two differ (the order of fields, the width of an image's features, padding, the scale of pixels and
actions), the weights make up for it.
"""

import math
from itertools import count, takewhile
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from gymnasium import spaces
from torch import Tensor, nn

from trimtab.envs.factory import open_envs
from trimtab.envs.task import as_task
from trimtab.errors import notify
from trimtab.functional.moments import Moments
from trimtab.policies.architecture import Architecture
from trimtab.policies.critics import Critics
from trimtab.policies.history import FrameStack
from trimtab.policies.pipeline import has_images, with_defaults
from trimtab.policies.policy import Policy
from trimtab.policies.sb3_files import Model, outlines
from trimtab.policies.transforms import Flatten, Normalize, RescaleActions, ScaleImages, Spaces, Transform
from trimtab.spaces.layout import Layout

Weights = dict[str, Tensor]
_KINDS: dict[str, dict[str, Any]] = {
    "ppo": {},
    "dqn": {"discrete": "epsilon_greedy", "orthogonal": False},
    "sac": {"continuous": "tanh_normal", "log_std": None, "orthogonal": False},
    "td3": {"continuous": "deterministic", "orthogonal": False},
}


def load_sb3(path: str | Path, task: Any, *, frames: int = 1, vec_normalize: Any = None) -> Policy:
    """The policy of a Stable-Baselines3 PPO, A2C, DQN, SAC, TD3 or DDPG model. Nothing is unpickled.

    `task` gives the spaces, so it needs the Gymnasium wrappers that the model was trained with. `frames` is
    the size of its VecFrameStack. `vec_normalize` is its VecNormalize, which you have loaded, or False to
    say that observations were not normalised.
    """
    return convert(Model(path), task, frames, vec_normalize)[0]


def convert(model: Model, task: Any, frames: int, vec_normalize: Any) -> tuple[Policy, Weights]:
    """The policy, and its action-value critics as a learner holds them."""
    with open_envs(as_task(task)) as envs:
        observation_space, action_space = envs.spaces()
    stack: list[Transform] = [FrameStack(frames)] if frames != 1 else []
    fields = {name: leaf.space for name, leaf in Layout(observation_space).leaves.items() if leaf.numeric}
    seen = {name: _as_seen(space, frames) for name, space in fields.items()}
    _require_fit(model, seen, Layout(observation_space).nested, action_space)
    statistics, clip, value_scale = _statistics(model, vec_normalize)
    q_networks = list(takewhile(bool, (model.take(f"critic.qf{index}") for index in count())))
    q_extractor = model.take("critic.features_extractor")
    actor, head, critic = _parts(model)
    if model.weights:
        raise model.refusal(f"it has a layer that the default policies lack, {next(iter(model.weights))}")

    images = [name for name in fields if _cnn(actor[0], name)]
    scales = {name: 255 if model.scales_images and _is_image(seen[name]) else 1 for name in fields}
    for name in (name for name in fields if scales[name] != 1 and name not in images):
        # Pixels for an MLP: statistics that no amount of training will move.
        statistics[name] = Moments(10**15, np.zeros(()), np.array(10**15 * 255.0**2))
    transforms = stack + ([Normalize(list(statistics), clip)] if statistics else [])
    transforms += _scalers({name: fields[name] for name in images}, observation_space, stack)
    settings: dict[str, Any] = {"hidden": _widths(actor[1]), "activation": model.activation}
    settings |= _KINDS[model.algorithm]
    if critic:
        shared = model.shares_extractor and images and not (actor[1] or critic[1])
        own = None if _widths(critic[1]) == settings["hidden"] else _widths(critic[1])
        settings |= {"critic": "shared" if shared else "separate", "critic_hidden": own}
    # A critic of trimtab's has a hidden layer, and no activation with weights.
    if q_networks and (widths := _widths(q_networks[0])[:-1]) and model.activation != "prelu":
        settings["critic_hidden"] = widths
    else:
        q_networks = []
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.default_generator.manual_seed(0)
        policy = Policy(
            observation_space, action_space, Architecture(**settings), with_defaults(transforms, False)
        )
        try:
            _fill(policy, model, scales, actor, head, critic, value_scale)
            critics = (
                _critics(policy, model, scales, q_extractor, q_networks, value_scale) if q_networks else {}
            )
        except (RuntimeError, KeyError) as error:
            raise model.refusal(f"its layers are not those of a default policy ({error})") from error
    for name, of in statistics.items():
        stored = policy.transforms[Normalize].statistics[name]
        stored.add(Moments(of.count, *(np.resize(each, stored.mean.shape) for each in (of.mean, of.m2))))
    policy.exploration = model.exploration
    if stack:
        notify(
            f"In an episode's first {frames - 1} steps, this policy sees the first frame repeated where "
            "VecFrameStack showed zeros, so it may act otherwise there."
        )
    return policy, critics


def _is_image(space: spaces.Space) -> bool:
    """By the rule of Stable-Baselines3, as is `_channels_last`."""
    if not isinstance(space, spaces.Box) or len(space.shape) != 3 or space.dtype != np.uint8:
        return False
    return bool((space.low == 0).all() and (space.high == 255).all())


def _channels_last(space: spaces.Space) -> bool:
    return _is_image(space) and bool(np.argmin(space.shape or ()))


def _as_seen(space: spaces.Space, frames: int) -> spaces.Space:
    """A field as the model's network had it: channels first, and frames end to end."""
    if not isinstance(space, spaces.Box):
        return space
    ends = [np.moveaxis(end, -1, 0) if _channels_last(space) else end for end in (space.low, space.high)]
    grey = frames > 1 and len(space.shape) == 2 and space.dtype == np.uint8
    if grey or len(space.shape) == 1 or _is_image(space):
        ends = [np.repeat(end[None] if grey else end, frames, 0) for end in ends]
    return spaces.Box(ends[0], ends[1], dtype=space.low.dtype.type)


def _require_fit(model: Model, seen: Spaces, nested: bool, action_space: spaces.Space) -> None:
    observations = outlines(spaces.Dict(seen) if nested else seen["observation"], "observation")
    for space in (*seen.values(), action_space):
        if np.any(getattr(space, "start", 0)):
            raise model.refusal(f"Stable-Baselines3 counts from 0, and the task has {space}")
    if isinstance(action_space, spaces.Box) and action_space.low.dtype.kind != "f":
        raise model.refusal(f"it acts in real numbers, which trimtab would round for {action_space}")
    for stored, given in (
        (model.actions, outlines(action_space, "action")),
        (model.observations, observations),
    ):
        for name in [*stored, *given]:
            old, new = stored.get(name), given.get(name)
            if not (old and new and str(old) == str(new)):
                times = math.prod(old.sizes) / max(math.prod(new.sizes), 1) if old and new else 0.0
                stacked = stored is model.observations and times > 1 and times.is_integer()
                raise model.refusal(
                    f"its '{name}' is {old or 'missing'}, but the task's is {new or 'missing'}. Give the "
                    "task the wrappers that the model was trained with"
                    + f", or for a VecFrameStack pass frames={times:.0f} (--frames {times:.0f})"
                    * stacked
                )
            if not old.bounded_like(new):
                was, now = (" ".join(each.bounds.split())[:80] for each in (old, new))
                problem = f"'{name}' had the bounds {was} in training, and has {now} in this task"
                if stored is model.actions or (old.bytes and len(old.sizes) == 3):
                    raise model.refusal(problem)
                notify(f"The model's {problem}. If a wrapper rescaled it, give the task that wrapper.")


def _statistics(model: Model, given: Any) -> tuple[dict[str, Moments], float, float]:
    """VecNormalize's moments by field, its clip, and the reward that a value of 1 stands for."""
    if given is None and model.kept_raw_observation:
        way_out = (
            "If observations were normalised, the statistics are a separate pickle: load it yourself, and "
            "give it to load_sb3 as vec_normalize. If not, pass vec_normalize=False (--no-vec-normalize)"
        )
        if model.algorithm == "ppo":
            raise model.refusal(f"it was trained under VecNormalize. {way_out}")
        notify(f"{model.path} does not show whether it was trained under VecNormalize. {way_out}.")
    if given is None or given is False:
        if given is False and model.kept_raw_observation and model.algorithm == "ppo":
            notify("If VecNormalize scaled the rewards, this policy's values are in its units.")
        return {}, 1.0, 1.0
    if not hasattr(given, "norm_obs"):
        raise model.refusal(f"vec_normalize takes a loaded VecNormalize, or False, not {given!r}")
    running = given.obs_rms if given.norm_obs else {}
    moments = {}
    for name, of in (running if isinstance(running, dict) else {"observation": running}).items():
        if name not in model.observations or math.prod(model.observations[name].sizes) % of.mean.size:
            raise model.refusal(f"the statistics of '{name}' in vec_normalize are another model's")
        seen = max(round(of.count), 1)
        moments[name] = Moments(seen, of.mean, seen * (of.var + given.epsilon - 1e-8))  # Normalize adds it.
    return moments, given.clip_obs, math.sqrt(given.ret_rms.var + given.epsilon) if given.norm_reward else 1.0


def _parts(model: Model) -> tuple[list[Weights], Weights, list[Weights]]:
    """The actor's extractor and layers; its head; and a value network's extractor, layers and head."""
    take = model.take
    if model.algorithm == "ppo":
        both = take("features_extractor")
        actor, critic = (
            [take(f"{short}_features_extractor") or both, take(f"mlp_extractor.{name}_net")]
            for short, name in (("pi", "policy"), ("vf", "value"))
        )
        return actor, take("action_net") | take("log_std"), [*critic, take("value_net")]
    for unused in ("critic_target", "actor_target", "q_net_target"):
        take(unused)
    if model.algorithm == "sac":
        mean, log_std = take("actor.mu"), take("actor.log_std")
        head = {name: torch.cat([mean[name], log_std[name]]) for name in mean.keys() & log_std.keys()}
        return [take("actor.features_extractor"), take("actor.latent_pi")], head, []
    owner, name = ("q_net", "q_net") if model.algorithm == "dqn" else ("actor", "mu")
    keys = [key for key in model.weights if key.startswith(f"{owner}.{name}.")]
    head = take(keys[-1].rpartition(".")[0]) if keys else {}
    return [take(f"{owner}.features_extractor"), take(f"{owner}.{name}")], head, []


def _widths(layers: Weights) -> tuple[int, ...]:
    return tuple(len(tensor) for tensor in layers.values() if tensor.ndim == 2)


def _cnn(extractor: Weights, field: str) -> list[Tensor]:
    """The weights and biases of a field's convolutions and of the layer after them, if it has any."""
    prefix = "" if "cnn.0.weight" in extractor else f"extractors.{field}."
    names = [f"{prefix}{n}.{p}" for n in ("cnn.0", "cnn.2", "cnn.4", "linear.0") for p in ("weight", "bias")]
    return [extractor[name] for name in names if name in extractor]


def _scalers(images: Spaces, space: spaces.Space, stack: list[Transform]) -> list[Transform]:
    """What has trimtab take just these fields for images, with their channels where the model had them."""
    last = [name for name in images if _channels_last(images[name])]
    first = [name for name in images if name not in last]
    scalers: list[Transform] = [ScaleImages(last, "last")] * bool(last)
    scalers += [ScaleImages(first, "first")] * bool(first)
    return scalers or ([ScaleImages([])] if stack or has_images(space, []) else [])


def _fill(
    policy: Policy,
    model: Model,
    scales: dict[str, int],
    actor: list[Weights],
    head: Weights,
    critic: list[Weights],
    value_scale: float,
) -> None:
    network: Any = policy.network
    if (log_std := head.pop("", None)) is not None:  # The model's Normal is over the action's own units.
        box = policy.transforms[RescaleActions].boxes["action"]
        centre, width = box.centre.flatten(), box.half_width.flatten()
        width = torch.where(width > 0, width, 1.0)
        head = {"weight": head["weight"] / width[:, None], "bias": (head["bias"] - centre) / width}
        network.heads[0].log_std.copy_(log_std - width.log())
    elif model.algorithm == "dqn":
        head = {name: tensor * value_scale for name, tensor in head.items()}
    towers: list[Any] = [(network.actor, network.heads[0].linear, *actor, head)]
    if critic:
        value = {name: tensor * value_scale for name, tensor in critic[2].items()}
        towers.append((network.critic or network.actor, network.value, *critic[:2], value))
    for torso, last, extractor, layers, output in towers:
        places = _fill_encoders(policy, torso.features, extractor, scales)
        columns = torch.cat([places[name] for name in model.observations])
        weights = layers | {f"{len(torso.features.body)}.{name}": tensor for name, tensor in output.items()}
        whole = nn.Sequential(*torso.features.body, last)
        first = torch.zeros_like(whole[0].weight, dtype=torch.float64)  # type: ignore[arg-type]
        whole.load_state_dict(weights | {"0.weight": first.index_copy(1, columns, weights["0.weight"])})


def _critics(
    policy: Policy,
    model: Model,
    scales: dict[str, int],
    extractor: Weights,
    members: list[Weights],
    scale: float,
) -> Weights:
    critics: Any = Critics(policy, len(members))
    places, size = _fill_encoders(policy, critics.features, extractor, scales), critics.features.size
    columns = [
        *(places[name] for name in model.observations),
        size + torch.arange(policy.distribution.encoded_size),
    ]
    for depth, layer in enumerate(critics.layers):
        weight, bias = (
            torch.stack([m[f"{2 * depth}.{part}"] for m in members]) for part in ("weight", "bias")
        )
        factor = scale if layer is critics.layers[-1] else 1.0
        layer.weight.zero_()[:, slice(None) if depth else torch.cat(columns)] = (factor * weight.mT).float()
        layer.bias.copy_(factor * bias[:, None])
    return critics.state_dict(prefix="critics.")


def _fill_encoders(policy: Policy, features: Any, extractor: Weights, scales: dict[str, int]) -> Weights:
    """Returns, for each field, where the model's features of it lie among the policy's."""
    flatten, places, start = policy.transforms[Flatten], {}, 0
    scalers = {k: v for step in policy.transforms.find(ScaleImages) for k, v in step.images.items()}  # type: ignore[union-attr, operator]
    for group, encoder in zip(features.names, features.encoders, strict=True):
        if group in scalers:
            shape, _, _, lowest, width = scalers[group]
            *convolutions, weight, bias = _cnn(extractor, group)
            convolutions[1] = convolutions[1] + lowest / scales[group] * convolutions[0].sum((1, 2, 3))
            convolutions[0] = convolutions[0] * (width / scales[group])
            *own, own_weight, own_bias = encoder.parameters()
            if len(bias) > len(own_bias):
                raise RuntimeError(f"an image has {len(bias)} features, and the limit is {len(own_bias)}")
            for parameter, tensor in zip(own, convolutions, strict=True):
                parameter.copy_(tensor)
            # Padding adds a row or a column to the last map. It and any further features start unheard.
            rows, columns = ((side - 28) // 8 for side in shape[1:])
            padding = [int((side - 28) % 8 > 0) for side in shape[1:]]
            weight = F.pad(weight.unflatten(1, (-1, rows, columns)), (0, padding[1], 0, padding[0]))
            own_weight[: len(bias)], own_bias[: len(bias)] = weight.flatten(1), bias
            places[group], start = start + torch.arange(len(bias)), start + len(own_bias)
        for name in flatten.groups.get(group, ()):
            size = flatten.one_hot[name].size if name in flatten.one_hot else flatten.elements[name]
            place = start + torch.arange(size)
            if _channels_last(policy.observations.leaves[name].space):
                place = place.reshape(policy.transforms.stored_spaces[name].shape or ()).movedim(-1, -3)
            places[name], start = place.flatten(), start + size
    return places
