"""The physics of three classic control tasks, with the constants that Gymnasium uses."""

from math import cos, pi, sin

import numpy as np
from gymnasium.envs.classic_control import AcrobotEnv, CartPoleEnv, PendulumEnv

from trimtab.envs.builtin.batched import BatchedEnv
from trimtab.functional.jit import kernel, subroutine

Four = tuple[float, float, float, float]


class CartPole(BatchedEnv):
    """A pole on a cart (Barto, Sutton and Anderson, 1983). State: position, speed, angle, spin."""

    original = CartPoleEnv
    start_spread = np.full(4, 0.05)

    @staticmethod
    @kernel
    def move(state: np.ndarray, actions: np.ndarray, rewards: np.ndarray, terminated: np.ndarray) -> None:
        gravity, pole_mass, total_mass, half_length, dt = 9.8, 0.1, 1.1, 0.5, 0.02
        lever = pole_mass * half_length / total_mass
        for n in range(len(state)):
            speed, angle, spin = state[n, 1], state[n, 2], state[n, 3]
            push = (10.0 if actions[n] == 1 else -10.0) / total_mass + lever * spin * spin * sin(angle)
            inertia = half_length * 4 / 3 - lever * cos(angle) * cos(angle)
            spin_rate = (gravity * sin(angle) - push * cos(angle)) / inertia
            state[n, 0] += dt * speed
            state[n, 1] += dt * (push - lever * spin_rate * cos(angle))
            state[n, 2] += dt * spin
            state[n, 3] += dt * spin_rate
            rewards[n] = 1.0
            terminated[n] = abs(state[n, 0]) > 2.4 or abs(state[n, 2]) > 12 * pi / 180

    @staticmethod
    @kernel
    def observe(state: np.ndarray, observations: np.ndarray) -> None:
        for n in range(len(state)):
            for j in range(4):
                observations[n, j] = state[n, j]


class Pendulum(BatchedEnv):
    """A pendulum of unit mass and length, to be swung upright. State: angle from upright, spin."""

    original = PendulumEnv
    start_spread = np.array([pi, 1.0])

    @staticmethod
    @kernel
    def move(state: np.ndarray, actions: np.ndarray, rewards: np.ndarray, terminated: np.ndarray) -> None:
        gravity, dt = 10.0, 0.05
        for n in range(len(state)):
            angle, spin, torque = state[n, 0], state[n, 1], _clip(actions[n, 0], 2.0)
            rewards[n] = -(_wrap(angle) ** 2 + 0.1 * spin**2 + 0.001 * torque**2)
            terminated[n] = False
            state[n, 1] = _clip(spin + dt * (1.5 * gravity * sin(angle) + 3 * torque), 8.0)
            state[n, 0] += dt * state[n, 1]

    @staticmethod
    @kernel
    def observe(state: np.ndarray, observations: np.ndarray) -> None:
        for n in range(len(state)):
            observations[n, 0], observations[n, 1] = cos(state[n, 0]), sin(state[n, 0])
            observations[n, 2] = state[n, 1]


class Acrobot(BatchedEnv):
    """Two links with a motor between them (Sutton, 1996). State: shoulder and elbow angles, then spins."""

    original = AcrobotEnv
    start_spread = np.full(4, 0.1)

    @staticmethod
    @kernel
    def move(state: np.ndarray, actions: np.ndarray, rewards: np.ndarray, terminated: np.ndarray) -> None:
        dt = 0.2
        for n in range(len(state)):
            start, torque = (state[n, 0], state[n, 1], state[n, 2], state[n, 3]), actions[n] - 1
            # One step of the classic Runge-Kutta method.
            k1 = _acrobot_rates(start, torque)
            k2 = _acrobot_rates(_advanced(start, k1, dt / 2), torque)
            k3 = _acrobot_rates(_advanced(start, k2, dt / 2), torque)
            k4 = _acrobot_rates(_advanced(start, k3, dt), torque)
            for j in range(4):
                state[n, j] += dt / 6 * (k1[j] + 2 * k2[j] + 2 * k3[j] + k4[j])
            state[n, 0], state[n, 1] = _wrap(state[n, 0]), _wrap(state[n, 1])
            state[n, 2], state[n, 3] = _clip(state[n, 2], 4 * pi), _clip(state[n, 3], 9 * pi)
            terminated[n] = -cos(state[n, 0]) - cos(state[n, 0] + state[n, 1]) > 1
            rewards[n] = 0.0 if terminated[n] else -1.0

    @staticmethod
    @kernel
    def observe(state: np.ndarray, observations: np.ndarray) -> None:
        for n in range(len(state)):
            for joint in range(2):
                observations[n, 2 * joint] = cos(state[n, joint])
                observations[n, 2 * joint + 1] = sin(state[n, joint])
                observations[n, 4 + joint] = state[n, 2 + joint]


@subroutine
def _acrobot_rates(state: Four, torque: float) -> Four:
    """The equations of motion for links of unit mass, length and inertia, with their mass at the middle."""
    shoulder, elbow, shoulder_spin, elbow_spin = state
    gravity = 9.8
    whole_inertia, shared_inertia, forearm_inertia = 3.5 + cos(elbow), 1.25 + 0.5 * cos(elbow), 1.25
    forearm_weight = 0.5 * gravity * sin(shoulder + elbow)
    coriolis = sin(elbow) * elbow_spin * (0.5 * elbow_spin + shoulder_spin)
    on_shoulder = coriolis - 1.5 * gravity * sin(shoulder) - forearm_weight
    on_elbow = torque - 0.5 * sin(elbow) * shoulder_spin**2 - forearm_weight
    coupling = shared_inertia / whole_inertia
    elbow_rate = (on_elbow - coupling * on_shoulder) / (forearm_inertia - coupling * shared_inertia)
    return shoulder_spin, elbow_spin, on_shoulder / whole_inertia - coupling * elbow_rate, elbow_rate


@subroutine
def _advanced(x: Four, rates: Four, dt: float) -> Four:
    return x[0] + dt * rates[0], x[1] + dt * rates[1], x[2] + dt * rates[2], x[3] + dt * rates[3]


@subroutine
def _wrap(angle: float) -> float:
    return (angle + pi) % (2 * pi) - pi


@subroutine
def _clip(value: float, bound: float) -> float:
    return min(max(value, -bound), bound)
