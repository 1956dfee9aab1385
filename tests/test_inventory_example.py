import runpy
from pathlib import Path

import numpy as np
import onnxruntime
import pytest

EXAMPLE = Path(__file__).parents[1] / "examples" / "inventory.py"


def test_the_agent_beats_the_rule_and_onnxruntime_alone_repeats_its_actions(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    example = runpy.run_path(str(EXAMPLE))
    assert example["agent"].interval[0] > example["rule"].interval[1]

    session, env, suppliers = onnxruntime.InferenceSession("inventory.onnx"), example["Inventory"](), set()
    for seed in range(10):
        (observation, _), over = env.reset(seed=seed), False
        while not over:
            inputs = {i.name: np.array([observation[i.name.split("/")[1]]]) for i in session.get_inputs()}
            (amount,), (supplier,) = session.run(["action/amount", "action/supplier"], inputs)
            expected = example["policy"].act(observation)
            assert (supplier, amount) == (expected["supplier"], pytest.approx(expected["amount"], abs=1e-3))
            suppliers.add(supplier)
            observation, _, _, over, _ = env.step({"supplier": supplier, "amount": amount})
    assert len(suppliers) > 1


def test_it_takes_at_most_twelve_lines_beyond_the_environment():
    _, environment_and_rest = EXAMPLE.read_text().split("\n\n\n", 1)
    script = environment_and_rest.split("\n\n\n", 1)[1].splitlines()
    assert len(["import onnxruntime", "import trimtab as tt", *script]) <= 12
