import pytest

from trimtab.compute.schedules import Constant, Geometric, Linear, Scheduled, value_at
from trimtab.errors import TrimtabError
from trimtab.settings import Settings


class Example(Settings):
    rate: Scheduled = 0.1


def test_values():
    assert [Linear(1, 0.1, 100)(steps) for steps in (0, 50, 100, 999)] == pytest.approx([1, 0.55, 0.1, 0.1])
    assert [Linear(1, 0, 100)(steps) for steps in (75, 100, 101)] == [0.25, 0, 0]
    assert [Geometric(1, 0.01, 10)(steps) for steps in (0, 5, 20)] == pytest.approx([1, 0.1, 0.01])
    assert value_at(Constant(2), 5) == value_at(2.0, 5) == 2.0


@pytest.mark.parametrize("value", [0, 0.5, Constant(1), Linear(1, 0, 1e5), Geometric(1, 0.1, 7)])
def test_a_setting_survives_its_stored_form(value):
    assert Example(**Example(rate=value).model_dump()).rate == value


def test_stored_form():
    table = {"schedule": "linear", "start": 1.0, "end": 0.0, "steps": 9}
    assert Example(rate=Linear(1, 0, 9)).model_dump() == {"rate": table}


@pytest.mark.parametrize(
    ("value", "message"),
    [
        *[(value, "finite number") for value in (-1, float("nan"), float("inf"), True, "fast", print)],
        ({"schedule": "lineer"}, "Did you mean 'linear'"),
        ({"schedule": "linear", "start": 1}, "start, end, steps"),
        ({"schedule": "linear", "start": 1, "end": 0, "steps": 0.5}, "steps must be a whole number"),
        ({"schedule": "geometric", "start": 1, "end": 0, "steps": 5}, "cannot start or end at 0"),
    ],
)
def test_bad_values_are_explained(value, message):
    with pytest.raises(TrimtabError, match=f"'rate'.*{message}"):
        Example(rate=value)
