"""A backend's errors and notes reach clients and logs without credentials or network addresses."""

import json
from base64 import b64encode, urlsafe_b64encode
from urllib.parse import quote

import pytest

from dragoman.backends.http.redaction import Redactor
from dragoman.contract.errors import DragomanError
from tests.backends.factories import collect_output, make_job
from tests.backends.fake_backends import encode_sse_events
from tests.backends.scripted_backend import DONE_EVENT, HELLO_EVENTS, STOP_EVENT, ScriptedBackend

KEY = "Zq/wErTy+uIoPaSdF=gHjKlMnBv"  # It has no digits, so its shape does not identify it.
REDACTOR = Redactor(KEY, "gpubox")


@pytest.mark.parametrize(
    "secret",
    [
        KEY,
        quote(KEY, safe=""),
        quote(quote(f"Bearer {KEY}", safe=""), safe="").removeprefix("Bearer%2520"),
        "".join(f"%{byte:02x}" for byte in KEY.encode()),
        "".join(f"\\u{byte:04x}" for byte in KEY.encode()),
        KEY.replace("/", "\\/"),
        *(b64encode(b"u:x"[:size] + KEY.encode()).decode() for size in range(3)),
        urlsafe_b64encode(KEY.encode()).decode(),
        KEY.encode().hex(),
        KEY[:8],
        KEY[:20] + "...",
        KEY[-8:],
        KEY[3:-3],
        *["sk-ab******wxyz", "****wxyz", "sk-...wxyz", "...wxyz", "ab…yz"],
        *["sk-other", "hf_AbCdEfGhIj", "AKIAIOSFODNNEXAMPLEX", "eyJhbGciOiJub25lIn0.e30.c2ln"],
        *["9f8e7d6c5b4a3210ffee", "123e4567-e89b-12d3-a456-426614174000"],
        *["https://user:pass@files/a?b=c", "http%3A%2F%2Ffiles%2Fa", "redis://cache"],
        *["gpubox", "gpubox:81", "localhost", "vllm:8000", "vllm_server:30000", "gpu-7:8192"],
        *["gpu-7.corp.internal:8000", "db.example.com", "vllm.default.svc.cluster.local"],
        *[
            "gpu-7.prod",
            "gpu01.prod.acme",
            "a-b.prod.acme",
            "llm.firma.de",
            "API.Example.ORG",
            "ip-10-0-3-7",
        ],
        *["10.1.2.3", "10.1.2.3:8000", "[fd00::7]:8000", "fe80::1%eth0", "::1", "::ffff:10.1.2.3"],
        "2001:db8:0:0:0:0:2:1",
    ],
)
@pytest.mark.parametrize("template", ["failed at {} today", "error ('{}')", "failed at {}, twice"])
def test_secret_is_replaced(secret, template):
    redacted = REDACTOR.redact_text(template.format(secret))
    assert redacted in (template.format("..."), template.format("...").replace(",", ""))


@pytest.mark.parametrize(
    "template",
    [
        "Authorization: Bearer {}",
        '{{"api_key": "{}"}}',
        "?token={}&a=b",
        "the key ending in {} is revoked",
        "HTTPConnectionPool(host='{}', port=80)",
        "could not resolve host: {}",
        "lookup {}: no such host",
        "worker {} died",
    ],
)
def test_secret_is_identified_by_its_context(template):
    assert REDACTOR.redact_text(template.format("node7abc")) == template.format("...")


@pytest.mark.parametrize(
    "text",
    [
        "body.messages.0.content: Field required; see body.tools.0.function.name or user.id",
        "meta-llama/Llama-3.1-8B-Instruct, qwen3:8b, llama3.2:70b, gpt-4.1-2025-04-14, gemma-2-it",
        "Qwen2ForCausalLM from hf-internal-testing/tiny, or Llama-3.2-1B.Q4_K_M.gguf",
        "server v0.32.0, llama.cpp b9222, v1.2.3.4, torch.cuda.OutOfMemoryError at engine.py:1234",
        "max_tokens:5000 is above 4096, top_p=0.95, 1e-05, at 10:30:00 on 2026-01-08T10:30:00Z",
        "Bearer token is missing; unknown key: temperature; bad token: 128009",
        r"root ::= [a-f]* in std::vector, \u0041 or 100%25, **bold**, and so on...",
        "tool_call_id call_6d5b57681d383d78fab15235 is unknown to the upstream server",
        "hf.co/org/model:Q8_0 is not loaded",
    ],
)
def test_ordinary_text_is_unchanged(text):
    redactor = Redactor("sk-no-key-required", "gpubox")
    assert redactor.redact_text(text, public_text="hf.co/org/model:Q8_0") == text


def test_text_is_truncated_between_words():
    assert REDACTOR.redact_text("a" + " " * 3193 + KEY) == "a ..."


def test_redaction_does_not_confirm_a_guess_of_the_next_character():
    assert REDACTOR.redact_text(KEY[1:9]) == KEY[1:9]


@pytest.mark.parametrize("is_mid_stream", [False, True])
async def test_errors_and_notes_are_redacted(
    create_pool, start_backend, monkeypatch, is_mid_stream
):
    monkeypatch.setenv("UPSTREAM_KEY", KEY)
    message = f"key {quote(KEY[:20])} failed on gpu-7.corp.internal"
    error = {"error": {"message": message}}
    backend = await start_backend(
        ScriptedBackend(
            HELLO_EVENTS, STOP_EVENT, DONE_EVENT, headers={"x-dragoman-notes": quote(message)}
        )
    )
    pool = await create_pool({"url": backend.url, "key_env": "UPSTREAM_KEY"})
    start_event, *_ = [event async for event in pool.generate(make_job(is_streaming=True))]
    assert start_event.notes[-1].message.endswith("notes: key ... failed on ...")

    if is_mid_stream:
        backend.steps = HELLO_EVENTS, encode_sse_events(error)
    else:
        backend.status, backend.steps = 400, [json.dumps(error).encode()]
    with pytest.raises(DragomanError, match=r": key \.\.\. failed on \.\.\.$"):
        await collect_output(pool, is_streaming=is_mid_stream)
