"""ModelRunner: logits of every supported model variant, the KV cache, and load errors."""

import json

import pytest
import safetensors.torch
import torch
from safetensors.torch import load_file, save_file

from dragoman.contract.errors import InvalidRequest
from dragoman.text.hub import resolve_model_directory
from dragoman_engine.batch import SequenceChunk
from dragoman_engine.devices.reference import ReferenceDevice
from dragoman_engine.model_runner import ModelRunner
from tests.engine.reference_logits import (
    PAGE_COUNT,
    SEQUENCES,
    VOCABULARY_SIZE,
    assert_matches_transformers,
    compute_chunked_logits,
    compute_transformers_logits,
    create_device,
)
from tests.tiny_models import TOKENIZER_MODEL, write_tiny_weights


def make_rope_config(rope_type, **parameters):
    return {"rope_parameters": {"rope_type": rope_type, "rope_theta": 1000.0, **parameters}}


ORIGINAL_LENGTH = {"original_max_position_embeddings": 256}
MODELS = {
    "llama": ("llama", {}),
    "biases": ("llama", {"attention_bias": True, "mlp_bias": True}),
    "untied and sharded": ("llama", {"tie_word_embeddings": False, "max_shard_size": "100kB"}),
    "no grouped-query attention": ("llama", {"num_key_value_heads": 4}),
    "sizes that need the reference device": ("llama", {"head_dim": 20, "hidden_size": 72}),
    "linear rope": ("llama", make_rope_config("linear", factor=4.0)),
    "dynamic rope": ("llama", make_rope_config("dynamic", factor=4.0)),
    "llama3 rope": (
        "llama",
        make_rope_config(
            "llama3", factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0, **ORIGINAL_LENGTH
        ),
    ),
    "longrope": (
        "llama",
        make_rope_config(
            "longrope",
            factor=8.0,
            short_factor=[1.5] * 16,
            long_factor=[8.0] * 16,
            **ORIGINAL_LENGTH,
        ),
    ),
    "mistral": ("mistral", {"sliding_window": None}),
    "mistral with a sliding window": ("mistral", {"sliding_window": 40}),
    "mistral with one sliding-window layer": (
        "mistral",
        {"sliding_window": 40, "layer_types": ["full_attention", "sliding_attention"]},
    ),
    "qwen2": ("qwen2", {}),
    "qwen2 with one sliding-window layer": (
        "qwen2",
        {"use_sliding_window": True, "sliding_window": 7, "max_window_layers": 1},
    ),
    "qwen3": ("qwen3", {}),
    "qwen3 with yarn": ("qwen3", make_rope_config("yarn", factor=8.0, **ORIGINAL_LENGTH)),
}


@pytest.fixture
def model_directory(tmp_path):
    return write_tiny_weights(tmp_path, vocab_size=VOCABULARY_SIZE)


def edit_config(model_directory, **changes):
    path = model_directory / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize("name", MODELS)
def test_logits_match_transformers(name, tmp_path):
    architecture, config = MODELS[name]
    model_directory = write_tiny_weights(
        tmp_path, architecture, vocab_size=VOCABULARY_SIZE, **config
    )
    runner = ModelRunner.load(
        model_directory, dtype="float32", kv_cache_tokens=PAGE_COUNT * ModelRunner.page_tokens
    )
    assert_matches_transformers(compute_chunked_logits(runner.launch_forward), model_directory)
    reference = create_device(ReferenceDevice, model_directory, torch.device("cpu"), torch.float32)
    assert_matches_transformers(compute_chunked_logits(reference.compute_logits), model_directory)


def test_real_model_with_default_options_matches_transformers():
    model_directory = resolve_model_directory(TOKENIZER_MODEL)
    runner = ModelRunner.load(model_directory, kv_cache_tokens=PAGE_COUNT * ModelRunner.page_tokens)
    actual = compute_chunked_logits(runner.launch_forward)
    expected = compute_transformers_logits(model_directory)
    kl_divergence = (expected.softmax(1) * (expected.log_softmax(1) - actual.log_softmax(1))).sum(1)
    assert kl_divergence.mean() < 0.002
    assert (runner.architecture, runner.parameter_count) == ("LlamaForCausalLM", 134_515_008)


def test_chunk_reads_pages_filled_in_the_same_batch(model_directory):
    runner = ModelRunner.load(model_directory, dtype="float32", kv_cache_tokens=256)
    token_ids, prefix_length = SEQUENCES[1], runner.page_tokens
    prefix_chunk = SequenceChunk(token_ids[:prefix_length], 0, [3], [])
    suffix_chunk = SequenceChunk(token_ids[prefix_length:], prefix_length, [3, 1, 2], [2, 30])
    logits = runner.launch_forward([suffix_chunk, prefix_chunk]).cpu()
    suffix_start = len(SEQUENCES[0]) + prefix_length
    expected = compute_transformers_logits(model_directory)[suffix_start:][[2, 30]]
    torch.testing.assert_close(logits, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"], ids=["optimized", "reference on a CPU"])
def test_sequence_continues_from_copied_page(model_directory, dtype):
    runner = ModelRunner.load(model_directory, dtype=dtype, kv_cache_tokens=96)
    runner.launch_forward([SequenceChunk(SEQUENCES[0][:20], 0, [2], [])])
    runner.copy_page(2, 1)
    original, copy = runner.launch_forward([SequenceChunk([9], 20, [page], [0]) for page in (2, 1)])
    assert torch.equal(original, copy)


def test_batch_without_logit_offsets_returns_no_rows(model_directory):
    runner = ModelRunner.load(model_directory, kv_cache_tokens=32)
    assert runner.launch_forward([SequenceChunk([1, 2], 0, [0], [])]).shape == (0, VOCABULARY_SIZE)


def test_nan_in_reused_page_does_not_affect_next_sequence(model_directory):
    weights = load_file(model_directory / "model.safetensors")
    weights["lm_head.weight"] = weights["model.embed_tokens.weight"].clone()
    weights["model.embed_tokens.weight"][7] = torch.nan
    save_file(weights, model_directory / "modified")
    (model_directory / "modified").replace(model_directory / "model.safetensors")
    runner = ModelRunner.load(model_directory, kv_cache_tokens=32)
    assert runner.launch_forward([SequenceChunk([7] * 20, 0, [0], [19])]).isnan().all()
    assert runner.launch_forward([SequenceChunk([1, 2], 0, [0], [1])]).isfinite().all()


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        (make_rope_config("yarn", factor=4.0, original_max_position_embeddings=2048), 8192),
        (MODELS["longrope"][1], 256),
        ({"rope_parameters": None, "rope_scaling": {"type": "dynamic", "factor": 2.0}}, 2048),
    ],
)
def test_context_length_is_limited_to_constant_rope_frequencies(model_directory, changes, expected):
    edit_config(model_directory, **changes)
    assert ModelRunner.load(model_directory, kv_cache_tokens=32).context_tokens == expected


@pytest.mark.parametrize(
    ("changes", "error_pattern"),
    [
        ({"model_type": "gemma2", "architectures": ["Gemma2ForCausalLM"]}, "Gemma2ForCausalLM"),
        (
            {"model_type": "novel", "architectures": None, "auto_map": {"AutoConfig": "a.B"}},
            "novel",
        ),
        ({"architectures": ["LlamaForSequenceClassification"]}, "SequenceClassification"),
        ({"quantization_config": {"quant_method": "awq"}}, "quantized weights"),
        ({"hidden_act": "gelu"}, "gelu"),
        (make_rope_config("novel"), "RoPE scaling novel"),
    ],
)
def test_unsupported_model_error_suggests_external_backend(model_directory, changes, error_pattern):
    edit_config(model_directory, **changes)
    with pytest.raises(InvalidRequest, match=f"{error_pattern}.*dragoman serve --backend URL"):
        ModelRunner.load(model_directory)


@pytest.mark.parametrize(
    ("changes", "error_pattern"),
    [
        ({"num_hidden_layers": 3}, "lack the tensor model.layers.2"),
        ({"tie_word_embeddings": False}, "lack the tensor lm_head.weight"),
        ({"intermediate_size": 128}, r"gate_proj.weight is \[96, 64\].*\[128, 64\]"),
        ({"vocab_size": 2000}, r"embed_tokens.weight is \[1001, 64\].*\[2000, 64\]"),
        ({"num_key_value_heads": 3}, "4 attention heads.*3"),
        ({"num_key_value_heads": 0}, "4 attention heads.*0"),
        ({"hidden_size": "wide"}, "hidden_size"),
    ],
)
def test_config_that_mismatches_weights_is_rejected(model_directory, changes, error_pattern):
    edit_config(model_directory, **changes)
    with pytest.raises(InvalidRequest, match=error_pattern):
        ModelRunner.load(model_directory)


def write_tensor(model_directory, name, tensor):
    path = model_directory / "model.safetensors"
    path.write_bytes(
        safetensors.torch.save(safetensors.torch.load(path.read_bytes()) | {name: tensor})
    )


@pytest.mark.parametrize(
    ("suffix", "dtype", "expected_cause"),
    [
        ("weight", torch.int8, "dtype I8"),
        ("weight", torch.uint8, "dtype U8"),
        ("weight", torch.float8_e4m3fn, "dtype F8_E4M3"),
        ("weight", torch.float8_e5m2, "dtype F8_E5M2"),
        ("qweight", torch.int32, "dtype I32"),
        *((name, torch.float32, "scale") for name in ("weight_scale", "weight_scale_inv", "SCB")),
    ],
)
def test_quantized_checkpoint_without_quantization_config_is_rejected(
    model_directory, suffix, dtype, expected_cause
):
    name = f"model.layers.1.mlp.up_proj.{suffix}"
    write_tensor(model_directory, name, torch.ones(96, 64).to(dtype))
    with pytest.raises(InvalidRequest, match=f"quantized weights .{name} .*{expected_cause}"):
        ModelRunner.load(model_directory)


def test_unused_buffers_in_checkpoint_are_ignored(model_directory):
    write_tensor(model_directory, "model.position_ids", torch.arange(8))
    write_tensor(model_directory, "model.layers.0.self_attn.rotary_emb.inv_freq", torch.ones(16))
    assert ModelRunner.load(model_directory, kv_cache_tokens=32).vocabulary_size == VOCABULARY_SIZE


@pytest.mark.parametrize("name", ["config.json", "model.safetensors"])
def test_truncated_file_is_rejected(model_directory, name):
    (model_directory / name).write_bytes((model_directory / name).read_bytes()[:100])
    with pytest.raises(InvalidRequest, match="cannot read"):
        ModelRunner.load(model_directory)


@pytest.mark.parametrize("index", ["[]", '{"weight_map": 1}', '{"weight_map": {"a": "absent"}}'])
def test_invalid_shard_index_is_rejected(model_directory, index):
    (model_directory / "model.safetensors.index.json").write_text(index)
    with pytest.raises(InvalidRequest, match="cannot read"):
        ModelRunner.load(model_directory)


def test_config_with_byte_order_mark_loads(model_directory):
    path = model_directory / "config.json"
    path.write_text(path.read_text(), "utf-8-sig", newline="\r\n")
    assert ModelRunner.load(model_directory, kv_cache_tokens=32).vocabulary_size == VOCABULARY_SIZE


@pytest.mark.parametrize(
    ("parameter", "option", "value"),
    [
        *(("device", "device", name) for name in ("abacus", "meta", "cuda:99")),
        ("dtype", "dtype", "int8"),
        ("kv_cache_tokens", "cache_tokens", 10**15),
    ],
)
def test_invalid_option_error_names_the_option(model_directory, parameter, option, value):
    with pytest.raises(InvalidRequest, match=f"`{option}`.*{value}"):
        ModelRunner.load(model_directory, **{parameter: value})
