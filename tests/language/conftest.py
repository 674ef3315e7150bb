from functools import cache

import pytest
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
