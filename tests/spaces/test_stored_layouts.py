import json
import tarfile

import pytest
from stored_layouts import ARCHIVE, CASES, actions, network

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
