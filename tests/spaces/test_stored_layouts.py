import json
import tarfile

import pytest
from stored_layouts import ARCHIVE, CASES, actions, make, network

import trimtab as tt


def unpacked(case, folder):
    """The run's folder, and its actions as stored and one iteration later."""
    with tarfile.open(ARCHIVE) as archive:
        archive.extractall(folder, filter="data")
    expected = json.loads((folder / "expected.json").read_text())[case]
    return folder / case, *(pytest.approx(values, abs=1e-3) for values in expected)


@pytest.mark.parametrize("case", CASES)
def test_a_stored_policy_acts_as_it_did_even_when_saved_again(case, tmp_path):
    run_dir, stored, _ = unpacked(case, tmp_path)
    policy = tt.load_policy(run_dir, network=network)
    policy.save(tmp_path / "again")
    assert actions(case, policy) == stored
    assert actions(case, tt.load_policy(tmp_path / "again", network=network)) == stored


@pytest.mark.parametrize("case", CASES)
def test_a_stored_run_resumes_and_lends_its_weights_in_the_layout_it_had(case, tmp_path):
    run_dir, stored, later = unpacked(case, tmp_path)
    with make(case, initial_weights=run_dir) as started:
        assert actions(case, started.policy) == stored
    for _ in range(2):  # The second time, from a checkpoint in today's format.
        with make(case, run_dir=run_dir, resume=True) as resumed:
            assert actions(case, resumed.fit(iterations=2).policy) == later
