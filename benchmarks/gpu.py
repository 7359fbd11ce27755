"""Run the CUDA tests, then measure the three GPU targets with random weights. Needs no network.

python -m benchmarks.gpu        # 17 GB of temporary files, and a GPU with 40 GB
python -m benchmarks.gpu 1B     # for a smaller GPU
python -m benchmarks.gpu tiny   # a smoke test of this benchmark, which also runs on a CPU
"""

import argparse
import asyncio
import gc
import subprocess
import sys
import time
from itertools import islice
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import torch
from transformers import ContinuousBatchingConfig, GenerationConfig

from benchmarks.clients import (
    ChatClient,
    generate_essay_prompts,
    make_chat_request,
    make_schema_fields,
)
from benchmarks.gateway_process import run_gateway_process
from benchmarks.random_models import SHAPES, write_random_model
from dragoman.text.tokenizer import Tokenizer
from dragoman_engine.batch import SequenceChunk
from dragoman_engine.model_runner import ModelRunner

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
BATCH_SIZE = 64
NEW_TOKENS = 256
CONTEXT_TOKENS = 512
PROMPTS = [*islice(generate_essay_prompts(), BATCH_SIZE)]
PERSON_SCHEMA = {
    "type": "object",
    "properties": {"name": {"type": "string"}, "age": {"type": "integer", "maximum": 120}},
    "required": ["name", "age"],
    "additionalProperties": False,
}
LONG_ARRAY_SCHEMA = {"type": "array", "items": PERSON_SCHEMA, "minItems": NEW_TOKENS}
"""No output can complete it within NEW_TOKENS, so every request generates that many."""


def measure_median_seconds(compute_scalar):
    def measure_once():
        start_time = time.perf_counter()
        compute_scalar().item()  # Synchronizes with the device.
        return time.perf_counter() - start_time

    return median(measure_once() for _ in range(31))


def measure_decode_step(model_directory, shape_name):
    """Return the seconds of a one-token decode step, and of summing as many bytes as it reads."""
    runner = ModelRunner.load(model_directory, kv_cache_tokens=2 * CONTEXT_TOKENS)
    page_table = [*range(runner.page_count)]
    runner.launch_forward([SequenceChunk([1] * CONTEXT_TOKENS, 0, page_table, [])])
    decode_chunk = SequenceChunk([1], CONTEXT_TOKENS, page_table, [0])
    step_seconds = measure_median_seconds(lambda: runner.launch_forward([decode_chunk]).argmax())
    # A step reads all weights except the input embeddings. Two bfloat16 weights make one float32.
    shape = SHAPES[shape_name]
    weight_count = runner.parameter_count - shape["vocab_size"] * shape["hidden_size"]
    return step_seconds, measure_median_seconds(torch.ones(weight_count // 2, device=DEVICE).sum)


def measure_transformers_throughput(model, model_directory):
    tokenizer = Tokenizer(model_directory)
    prompts = [tokenizer.encode(prompt) for prompt in PROMPTS]
    sampling = GenerationConfig(max_new_tokens=NEW_TOKENS, do_sample=True, top_k=0, eos_token_id=-1)
    batching = ContinuousBatchingConfig(num_blocks=4 * BATCH_SIZE, max_batch_tokens=2048)
    for _ in "warm-up", "timed":
        start_time = time.perf_counter()
        outputs = model.generate_batch(prompts, sampling, batching, persistent_manager=True)
        seconds = time.perf_counter() - start_time
    model.destroy_cached_continuous_batching_manager()
    return sum(len(output.generated_tokens) for output in outputs.values()) / seconds


async def measure_dragoman_throughput(url, **fields):
    # With greedy decoding a random model repeats itself, and speculation would inflate the result.
    requests = [
        make_chat_request(prompt, max_tokens=NEW_TOKENS, temperature=1, **fields)
        for prompt in PROMPTS
    ]
    async with ChatClient.connect(url) as client:
        await client.send_all(requests, BATCH_SIZE)  # Warm-up.
        return await client.measure_tokens_per_second(requests, BATCH_SIZE)


def release_device_memory():
    gc.collect()
    torch.cuda.empty_cache()


def report_targets(model_directory, shape_name):
    transformers_rate = measure_transformers_throughput(
        write_random_model(model_directory, shape_name, DEVICE), model_directory
    )
    release_device_memory()
    step_seconds, read_seconds = measure_decode_step(model_directory, shape_name)
    release_device_memory()
    with run_gateway_process("--model", model_directory) as gateway:
        unconstrained_rate = asyncio.run(measure_dragoman_throughput(gateway.url, ignore_eos=True))
        constrained_rate = asyncio.run(
            measure_dragoman_throughput(gateway.url, **make_schema_fields(LONG_ARRAY_SCHEMA))
        )
        log = gateway.log_path.read_text()
        assert "FAILED ITS CHECK" not in log, log
    step_ms, read_ms = step_seconds * 1e3, read_seconds * 1e3
    for label, value, baseline, target in [
        ("Decode step / reading the weights, ms", step_ms, read_ms, "at most 1.4 (8B)"),
        (
            "Constrained / unconstrained, tokens/s",
            constrained_rate,
            unconstrained_rate,
            "at least 0.95",
        ),
        ("Dragoman / transformers, tokens/s", unconstrained_rate, transformers_rate, "at least 2"),
    ]:
        figures = f"{value:.2f} / {baseline:.2f} | {value / baseline:.2f}"
        print(f"| {shape_name} | {label} | {figures} | {target} |", flush=True)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("shapes", nargs="*", default=["1B", "8B"], help=", ".join(SHAPES))
    options = parser.parse_args()
    if unknown := set(options.shapes) - set(SHAPES):
        parser.error(f"unknown shape: {', '.join(unknown)}")
    test_status = 0
    if DEVICE == "cuda":
        print(torch.cuda.get_device_name(), "with PyTorch", torch.__version__, flush=True)
        command = [sys.executable, "-m", "pytest", "tests/engine/test_cuda_device.py"]
        test_status = subprocess.call(command, cwd=Path(__file__).parent.parent)
    elif options.shapes != ["tiny"]:
        parser.error("PyTorch finds no GPU")
    print("| Shape | Measure | Figures | Ratio | Target on an H100 |\n" + "|---" * 5 + "|")
    for shape_name in options.shapes:
        with TemporaryDirectory() as directory:
            report_targets(Path(directory, shape_name), shape_name)
    sys.exit(test_status)


if __name__ == "__main__":
    main()
