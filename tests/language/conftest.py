from functools import cache

import agents
import pytest
from stand_in import StandIn
from tiny import make_model


@pytest.fixture(scope="session")
def model_of(tmp_path_factory):
    return cache(lambda architecture: make_model(tmp_path_factory.mktemp(architecture), architecture))


@pytest.fixture
def llama(model_of):
    return model_of("llama")


@pytest.fixture(params=["grpo", "lm_ppo"])
def algorithm(request):
    return request.param


@pytest.fixture(scope="session")
def agent(tmp_path_factory):
    """A model that has half learned to call a tool."""
    return agents.trained_model(tmp_path_factory.mktemp("agent"))


@pytest.fixture
def serve():
    servers = []
    yield lambda model: servers.append(StandIn(model)) or servers[-1]
    for server in servers:
        server.stop()
