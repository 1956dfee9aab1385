import dataclasses
import decimal
import enum
import functools
import uuid

import numpy as np
import pytest

from trimtab.envs.digests import fingerprint

Side = enum.Enum("Side", "BUY SELL")
TABLE = np.zeros((25_000, 4))


class Slotted:
    __slots__ = ("value",)

    def __init__(self, value):
        self.value = value


class Private:
    def __init__(self, value):
        self._value = value


@dataclasses.dataclass
class Case:
    value: int


@pytest.mark.parametrize(
    "make",
    [
        *(range, slice, decimal.Decimal, Side, Slotted, Private, Case),
        *(lambda n: {n, "a"}, lambda n: uuid.UUID(int=n), lambda n: {"a": [0] * 500 + [n]}),
        lambda n: TABLE + np.array([0, 0, 0, n]),
    ],
)
def test_other_values_give_another_fingerprint(make):
    assert fingerprint([make(1)] * 100) == fingerprint([make(1)] * 100) != fingerprint([make(2)] * 100)


def test_a_cache_that_fills_changes_nothing():
    class Lazy(Private):
        @functools.cached_property
        def data(self):
            return [1, 2]

    scenario = Lazy(1)
    before = fingerprint([scenario])
    assert scenario.data and fingerprint([scenario]) == before
