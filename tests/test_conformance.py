from pathlib import Path

import pytest
from conformance.run import run_file
from servers import remote

import forebay

SCRIPTS = sorted((Path(__file__).parent / "conformance").glob("*.slt"))


@pytest.mark.parametrize("reopen", [False, True], ids=["open", "reopen"])
@pytest.mark.parametrize("script", SCRIPTS, ids=lambda path: path.stem)
def test_script_passes(script, reopen):
    outcomes = run_file(script, reopen)
    assert outcomes
    assert all(outcomes)


@pytest.mark.parametrize("script", SCRIPTS, ids=lambda path: path.stem)
def test_script_passes_over_a_remote_connection(script):
    outcomes = run_file(script, False, lambda warehouse: remote(forebay.connect(warehouse)))
    assert outcomes
    assert all(outcomes)
