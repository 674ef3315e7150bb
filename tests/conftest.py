import os
from pathlib import Path
from typing import NamedTuple

import pytest
from hypothesis import settings

from corral.cli import main
from corral.core.log import warn_once

# Tests run side by side, and threads that wait for a busy core are many times slower than none.
os.environ["OMP_NUM_THREADS"] = "1"
STARTUP = str(Path(__file__).with_name("startup"))  # For xdist's workers, and every process of a test.
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), STARTUP]))

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    warn_once.cache_clear()


@pytest.fixture(params=["fused", "torch"])
def engine(request):
    return request.param


class Outcome(NamedTuple):
    status: int
    out: str
    err: str


@pytest.fixture
def cli(capfd):
    """Runs the command in this process."""

    def run(*arguments):
        capfd.readouterr()
        status = main([str(argument) for argument in arguments])
        return Outcome(status, *capfd.readouterr())

    return run
