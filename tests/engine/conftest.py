import pytest
import torch
from transformers import AutoModelForCausalLM

from dragoman_engine.devices.cpu.device import CpuDevice
from dragoman_engine.devices.reference import ReferenceDevice
from tests.engine.harness import start_engine
from tests.tiny_models import write_tiny_model


@pytest.fixture(scope="session")
def engine_model_directory(tmp_path_factory):
    return write_tiny_model(tmp_path_factory.mktemp("tiny"), tie_word_embeddings=False)


@pytest.fixture(scope="session")
def tiny_engine(engine_model_directory):
    with start_engine(engine_model_directory) as client:
        yield client


@pytest.fixture(scope="session")
def small_cache_engine(engine_model_directory):
    """An engine limited to 256 tokens of KV cache and 16 sequences."""
    with start_engine(engine_model_directory, kv_cache_tokens=256, max_sequences=16) as client:
        yield client


@pytest.fixture(scope="module")
def reference_logprobs(engine_model_directory):
    """A function from token ids to transformers' logprobs. Row i predicts token i + 1."""
    model = AutoModelForCausalLM.from_pretrained(engine_model_directory, dtype=torch.float32)
    return lambda token_ids: model(torch.tensor([token_ids])).logits[0].detach().log_softmax(1)


@pytest.fixture
def force_overlap(monkeypatch):
    """Make new engines overlap host work with the forward pass, as they do on a GPU.

    This uses the reference device because, like a GPU, it does not overwrite earlier logits.
    """
    monkeypatch.setattr(CpuDevice, "supports_model", lambda *_: False)
    monkeypatch.setattr(ReferenceDevice, "is_asynchronous", True)
