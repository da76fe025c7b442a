from pathlib import Path

import pytest
from conformance.run import run_file

SCRIPTS = sorted((Path(__file__).parent / "conformance").glob("*.slt"))


@pytest.mark.parametrize("reopen", [False, True], ids=["open", "reopen"])
@pytest.mark.parametrize("script", SCRIPTS, ids=lambda path: path.stem)
def test_script_passes(script, reopen):
    outcomes = run_file(script, reopen)
    assert outcomes
    assert all(outcomes)
