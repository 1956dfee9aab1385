"""Confidence intervals."""

import math

import numpy as np


def student_quantile(probability: float, degrees: int) -> float:
    """The quantile of Student's t, for a probability of at least one half.

    With t = √ν tan θ, the density is proportional to cos^(ν-1) θ, which is integrated numerically.
    """
    # Beyond this angle the density is below e⁻⁵⁰.
    angles = np.linspace(0, min(math.pi / 2, 10 / math.sqrt(degrees)), 20_001)
    density = np.cos(angles) ** (degrees - 1)
    mass = np.concatenate([[0], np.cumsum(density[1:] + density[:-1])])
    return math.sqrt(degrees) * math.tan(np.interp(2 * probability - 1, mass / mass[-1], angles))
