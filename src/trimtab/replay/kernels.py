"""The ring's bookkeeping. Kernels work out where things go; a Mover then moves leaves of any dtype.

`marks` has a row for each slot. AGE counts the steps before this one in its episode. FINAL is 0 while the
episode goes on, and else the pool row of its last observation.
`free` lists the pool rows to reuse: [highest row ever used, number listed, rows...].
"""

import numpy as np

from trimtab.functional.jit import kernel

AGE, FINAL, TERMINATED, TRUNCATED = range(4)


@kernel
def link(
    marks: np.ndarray,
    stored_rewards: np.ndarray,
    counts: np.ndarray,
    free: np.ndarray,
    steps_per_env: int,
    moves: np.ndarray,
    rewards: np.ndarray,
    terminated: np.ndarray,
    truncated: np.ndarray,
    valid: np.ndarray,
    start: int,
    stop: int,
) -> tuple[int, int, int]:
    """Append steps, evicting the oldest. Returns how many were added, end an episode, and open one.

    For each step `moves` gets: its index, its place in the rollout, its slot, the next slot, its pool row,
    and its successor's place in the rollout.
    """
    num_envs, slots = len(counts), len(marks)
    steps = ends = openings = 0
    for t in range(start, stop):
        for env in range(num_envs):
            if not valid[t, env]:
                continue
            index = counts[env] * num_envs + env
            slot, previous = index % slots, (index - num_envs) % slots
            opens = counts[env] == 0 or marks[previous, FINAL] > 0
            ended = terminated[t, env] or truncated[t, env]
            if counts[env] >= steps_per_env:
                _release_row(marks, free, (index - steps_per_env * num_envs) % slots)
            marks[slot, AGE] = 0 if opens else marks[previous, AGE] + 1
            marks[slot, FINAL] = _claim_row(free) if ended else 0
            marks[slot, TERMINATED] = terminated[t, env]
            marks[slot, TRUNCATED] = truncated[t, env]
            stored_rewards[slot] = rewards[t, env]
            counts[env] += 1
            moves[0, steps] = index
            moves[1, steps] = t * num_envs + env
            moves[2, steps] = slot
            moves[3, steps] = (index + num_envs) % slots
            moves[4, steps] = marks[slot, FINAL]
            moves[5, steps] = (t + 1) * num_envs + env
            steps += 1
            ends += ended
            openings += opens
    return steps, ends, openings


@kernel
def claim_rows(marks: np.ndarray, free: np.ndarray, slots: np.ndarray) -> None:
    for slot in slots:
        marks[slot, FINAL] = _claim_row(free)


@kernel
def _claim_row(free: np.ndarray) -> int:
    if free[1] == 0:
        free[0] += 1
        return free[0]
    free[1] -= 1
    return free[2 + free[1]]


@kernel
def _release_row(marks: np.ndarray, free: np.ndarray, slot: int) -> None:
    if marks[slot, FINAL] > 0:
        free[2 + free[1]] = marks[slot, FINAL]
        free[1] += 1
        marks[slot, FINAL] = 0


@kernel
def follow(
    marks: np.ndarray,
    stored_rewards: np.ndarray,
    counts: np.ndarray,
    indices: np.ndarray,
    gamma: float,
    n_step: int,
    found: np.ndarray,
    rewards: np.ndarray,
    discounts: np.ndarray,
    terminated: np.ndarray,
    truncated: np.ndarray,
) -> int:
    """Walk up to n steps from each index, stopping at an episode's end or the write head.

    For each index `found` gets: its slot, its successor's slot, the steps walked. For each walk that ended
    an episode it gets the place in the batch and the pool row; the number of those is returned.
    """
    num_envs, slots = len(counts), len(marks)
    ends = 0
    for i, index in enumerate(indices):
        slot = found[0, i] = index % slots
        most = 1 if n_step == 1 else min(n_step, counts[index % num_envs] - index // num_envs)
        total, discount, walked = np.float64(stored_rewards[slot]), gamma, 1
        while walked < most and marks[slot, FINAL] == 0:
            slot = (slot + num_envs) % slots
            total += discount * stored_rewards[slot]
            discount *= gamma
            walked += 1
        found[1, i] = (slot + num_envs) % slots
        found[2, i] = walked
        rewards[i] = total
        discounts[i] = 0.0 if marks[slot, TERMINATED] else discount
        terminated[i] = marks[slot, TERMINATED]
        truncated[i] = marks[slot, TRUNCATED]
        if marks[slot, FINAL] > 0:
            found[3, ends] = i
            found[4, ends] = marks[slot, FINAL]
            ends += 1
    return ends


@kernel
def episodes(
    marks: np.ndarray, counts: np.ndarray, steps_per_env: int, indices: np.ndarray, bounds: np.ndarray
) -> None:
    """For each index `bounds` gets those of the first and the last live step of its episode."""
    num_envs, slots = len(counts), len(marks)
    for i, index in enumerate(indices):
        step, env = divmod(index, num_envs)
        opened = step - marks[index % slots, AGE]
        inside, outside = step, counts[env]
        while outside - inside > 1:
            middle = (inside + outside) // 2
            if middle - marks[(middle * num_envs + env) % slots, AGE] == opened:
                inside = middle
            else:
                outside = middle
        bounds[0, i] = max(opened, counts[env] - steps_per_env) * num_envs + env
        bounds[1, i] = inside * num_envs + env


@kernel
def spread(counts: np.ndarray, steps_per_env: int, uniforms: np.ndarray, indices: np.ndarray) -> None:
    """Turn draws from [0, 1) into indices, every live step being as likely as any other."""
    num_envs = len(counts)
    longest = total = 0
    for count in counts:
        longest = max(longest, min(count, steps_per_env))
        total += min(count, steps_per_env)
    even = total == longest * num_envs
    for i, uniform in enumerate(uniforms):
        back = min(int(uniform * total), total - 1)
        if even:
            back, env = divmod(back, num_envs)
        else:  # Skipped reset steps leave rings of different lengths, until all are full.
            env = 0
            while back >= min(counts[env], steps_per_env):
                back -= min(counts[env], steps_per_env)
                env += 1
        indices[i] = (counts[env] - 1 - back) * num_envs + env
