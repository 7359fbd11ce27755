from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from tests.harness import SMALL_MODEL, start_gateway

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=HealthCheck
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption(
        "--specs", type=Path, help="a directory with OpenAI's and TGI's API descriptions"
    )
    parser.addoption("--soak", type=int, default=200, help="how many requests the soak test sends")


@pytest.fixture(scope="session")
def gateway():
    """The product as users start it, with a real model."""
    with start_gateway("--model", SMALL_MODEL) as client:
        yield client


@pytest.fixture(scope="session")
def tiny_model_directory(tmp_path_factory):
    """A random model with a short context, so that every request finishes quickly."""
    from tests.tiny_models import write_tiny_model

    return write_tiny_model(tmp_path_factory.mktemp("tiny"), max_position_embeddings=192)


@pytest.fixture(scope="session")
def tiny_gateway(tiny_model_directory):
    with start_gateway("--model", tiny_model_directory) as client:
        yield client
