"""The playground in headless Chromium, against a gateway with a real model."""

import json
import math
import re
import shutil
import subprocess

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.harness import SMALL_MODEL, assert_success, make_user_messages, start_gateway
from tests.stack.examples import EXAMPLES, parametrize_examples

pytestmark = pytest.mark.stack

MARKUP = "<img src=x onerror=alert(1)></span><script>alert(2)</script> &amp; 日本 🙂"


@pytest.fixture(scope="module")
def browser():
    chromium = shutil.which("chromium")
    assert chromium, "these tests require `chromium` on PATH"
    expect.set_options(timeout=60_000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(
            executable_path=chromium, args=["--disable-gpu", "--disable-quic"]
        )


@pytest.fixture
def page(browser):
    """Fail the test on a script error, a CSP violation or a request to another origin."""
    errors, origins = [], set()
    with browser.new_context(viewport={"width": 1280, "height": 800}) as context:
        page = context.new_page()
        page.on("pageerror", lambda error: errors.append(error))
        page.on("console", lambda message: errors.append(message.text))
        page.on("request", lambda request: origins.add(request.url.split("/")[2]))
        yield page
    assert [error for error in errors if "responded with a status" not in str(error)] == []
    assert len(origins) == 1


def open_example(page, gateway, name="openai/schema", body=None):
    page.goto(f"{gateway.url}/playground#{name}")
    expect(page.locator("#view-content")).to_contain_text("sampling")
    if body:
        with page.expect_response(re.compile("/dragoman/explain/")):
            page.get_by_label("Request body").fill(json.dumps(body, ensure_ascii=False))


def run_request(page):
    page.get_by_role("button", name="Run").click()
    return wait_for_status(page)


def wait_for_status(page):
    expect(page.locator("#status")).to_contain_text(re.compile(r"\d s$"))
    return page.inner_text("#status")


def select_view(page, title):
    page.get_by_role("radio", name=title).check()
    return page.locator("#view-content").text_content()


def get_output_texts(page):
    return page.locator(".tokens").all_text_contents()


@parametrize_examples
def test_example_shows_the_same_tokens_streaming_and_non_streaming(page, gateway, name):
    body, route = EXAMPLES[name]["body"], EXAMPLES[name]["route"]
    open_example(page, gateway, name)
    assert json.loads(page.input_value("#body")) == body
    assert run_request(page).startswith("finish: ")
    assert page.text_content("#response-error") == page.text_content("#request-error") == ""
    assert page.locator("#candidates li").count() >= 5
    texts, parts = get_output_texts(page), page.locator("dd").all_text_contents()
    assert all(texts)
    select_view(page, "GrammarSpec")
    is_constrained = "no constraint" not in page.text_content("#caption")
    assert (page.locator("#output .forced").count() > 0) == is_constrained

    if route.startswith("/generate"):
        page.select_option("#route", "/generate" if "stream" in route else "/generate_stream")
    else:
        page.fill("#body", json.dumps(body | {"stream": False}))
    assert run_request(page).startswith("finish: ")
    assert (get_output_texts(page), page.locator("dd").all_text_contents()) == (texts, parts)


def test_token_styles_match_the_reported_logprobs(page, gateway):
    example = EXAMPLES["openai/schema"]
    response = assert_success(
        gateway.post(example["route"], json=example["body"] | {"stream": False})
    )
    entries = response["choices"][0]["logprobs"]["content"]
    open_example(page, gateway)
    run_request(page)
    rendered_tokens = page.locator("#output .token").evaluate_all(
        """nodes => nodes.map(node => ({
            text: node.textContent,
            underlined: getComputedStyle(node).borderBottomStyle === "solid",
            opacity: Number(getComputedStyle(node).backgroundColor.match(/([\\d.]+)\\)/)[1]),
        }))"""
    )
    for token, entry in zip(rendered_tokens, entries, strict=True):
        assert (token["text"], token["underlined"]) == (entry["token"], "forced" in entry)
        improbability = 1 - math.exp(entry["logprob"])
        assert token["opacity"] == pytest.approx(0.06 + 0.74 * improbability, abs=0.1)


def test_views_update_on_edit_and_preserve_integers_and_key_order(page, gateway):
    schema = {"properties": {"b": {"type": "null"}, "1": {"type": "null"}}}
    body = {
        "messages": make_user_messages("Hi"),
        "guided_json": schema,
        "seed": 2**63 + 1,
        "store": True,
    }
    dry_run = assert_success(gateway.post("/dragoman/explain/v1/chat/completions", json=body))
    open_example(page, gateway, body=body)
    expect(page.get_by_label("Notes")).to_contain_text("store has no effect")
    assert json.loads(select_view(page, "Canonical"))["sampling"]["seed"] == 2**63 + 1
    assert json.dumps(json.loads(select_view(page, "GrammarSpec"))) == json.dumps(
        dry_run["grammar"]
    )
    assert json.loads(select_view(page, "Backend")) == dry_run["request"]["body"]


def test_model_output_and_errors_are_not_parsed_as_markup(page, gateway):
    body = {"messages": make_user_messages(MARKUP), "guided_choice": [MARKUP], "stream": True}
    open_example(page, gateway, body=body | {"logprobs": True})
    run_request(page)
    assert get_output_texts(page) == [MARKUP]
    page.fill("#body", json.dumps(body))
    run_request(page)
    expect(page.locator("dd")).to_have_text(MARKUP)
    assert select_view(page, "Raw").endswith("data: [DONE]\n\n")
    page.fill("#body", json.dumps(body | {"<img src=x>": 1}))
    expect(page.locator("#request-error")).to_contain_text("<img src=x>")
    assert page.locator("main :is(img, script)").count() == 0


def test_responses_tool_call_is_shown_with_its_arguments(page, gateway):
    chat = EXAMPLES["openai/tool"]["body"]
    base_body = {"input": "Weather in Venice?", "tool_choice": "required", "temperature": 0}
    responses_tools = [{"type": "function", **chat["tools"][0]["function"]}]
    for stream in (True, False):
        body = base_body | {
            "tools": responses_tools,
            "parallel_tool_calls": False,
            "stream": stream,
        }
        page.goto("about:blank")
        open_example(page, gateway, "openai/responses", body)
        run_request(page)
        expect(page.locator("dd")).to_have_text(re.compile(r'get_weather\(\{"city": .*\}\)'))


def test_errors_name_the_field_and_an_example_can_be_reset(page, gateway):
    open_example(page, gateway, "tgi/regex", {"inputs": "Hi", "parameters": {"top_p": 7}})
    expect(page.locator("#request-error")).to_contain_text(re.compile("422.*top_p"))
    expect(page.locator("#view-content")).to_be_empty()
    page.fill("#body", '{"inputs": "unclosed')
    run_request(page)
    expect(page.get_by_role("alert")).to_contain_text("JSON")

    page.select_option("#example", "schema")
    page.select_option("#example", "regex")
    assert page.input_value("#body") == '{"inputs": "unclosed'
    page.get_by_role("button", name="Reset example").click()
    assert json.loads(page.input_value("#body")) == EXAMPLES["tgi/regex"]["body"]
    expect(page.locator("#request-error")).to_be_hidden()


def test_status_reports_truncated_and_stopped_responses(page, gateway):
    body = {"prompt": "Once", "ignore_eos": True, "logprobs": 0, "stream": True}
    open_example(page, gateway, "openai/completion", body | {"max_tokens": 2})
    assert run_request(page).startswith("truncated: length · 2 tokens")
    page.fill("#body", json.dumps(body | {"max_tokens": 8000}))
    page.get_by_role("button", name="Run").click()
    expect(page.locator("#output .token").nth(3)).to_be_attached()
    page.get_by_role("button", name="Stop").click()
    assert wait_for_status(page).startswith("stopped")


def test_failed_stream_keeps_its_text_and_shows_the_error(page, gateway):
    events = [{"choices": [{"index": 0, "delta": {"content": "Half"}}]}, {"error": "backend error"}]
    stream = "".join(f"data: {json.dumps(event)}\n\n" for event in events)
    open_example(page, gateway)
    page.route(f"{gateway.url}/v1/chat/completions", lambda route: route.fulfill(body=stream))
    run_request(page)
    assert (page.text_content("dd"), page.text_content("#response-error")) == (
        "Half",
        "backend error",
    )


def test_page_is_usable_by_keyboard(page, gateway):
    open_example(page, gateway)
    expect(page.get_by_role("combobox", name="Model")).to_be_visible()
    for key in ("Tab", "Tab", "ArrowRight", "Control+Enter"):
        page.keyboard.press(key)
    assert wait_for_status(page).startswith("finish: eos_token")
    assert page.url.endswith("#tgi")

    for key in ["Tab"] * 5 + ["Home", "ArrowRight"]:
        page.keyboard.press(key)
    second_token = page.locator("#output .token").nth(1)
    expect(second_token).to_be_focused()
    expect(page.locator("#token-summary code")).to_have_text(second_token.text_content())
    for key in ("Tab", "ArrowRight"):
        page.keyboard.press(key)
    expect(page.locator("#view-content")).to_contain_text('"regex"')


@pytest.mark.parametrize(("scheme", "width"), [("light", 1280), ("dark", 900), ("light", 360)])
def test_page_fits_the_viewport_and_follows_the_color_scheme(page, gateway, scheme, width):
    page.emulate_media(color_scheme=scheme)
    page.set_viewport_size({"width": width, "height": 700})
    open_example(page, gateway, "openai/tool")
    run_request(page)
    expect(page.locator("#output .token").first).to_be_in_viewport()
    count_overflowing = "nodes => nodes.filter(node => node.scrollWidth > node.clientWidth).length"
    assert (
        page.locator("html, section, .toolbar, [role=radiogroup]").evaluate_all(count_overflowing)
        == 0
    )
    # The textarea draws the caret and its highlighted copy the text, so both must wrap alike.
    assert page.locator("#body").evaluate("node => node.scrollHeight <= node.clientHeight")
    background = page.evaluate("getComputedStyle(document.body).backgroundColor")
    assert (int(re.search(r"\d+", background)[0]) < 128) == (scheme == "dark")


def test_page_prompts_for_an_api_key_and_its_curl_command_works(page, gateway):
    environment = {"DRAGOMAN_API_KEY": "secret-key"}
    with start_gateway("--backend", gateway.url, env=environment) as authenticated_gateway:
        page.goto(f"{authenticated_gateway.url}/playground")
        expect(page.get_by_label("API key")).to_be_focused()
        for api_key, expected_error in (
            ("wrong", "The gateway rejected this API key."),
            ("secret-key", ""),
        ):
            page.get_by_label("API key").fill(api_key)
            page.keyboard.press("Enter")
            expect(page.locator("#request-error")).to_have_text(expected_error)
        expect(page.locator("#model")).to_have_value(SMALL_MODEL)

        body = {"messages": make_user_messages("Hi"), "guided_choice": ["it's $HOME `id`"]}
        page.fill("#body", json.dumps(body))
        assert run_request(page).startswith("finish: stop")
        page.get_by_role("radio", name="curl").check()
        expect(page.locator("#view-content")).to_contain_text("guided_choice")
        curl_command = page.text_content("#view-content")
        assert "secret-key" not in curl_command
        result = subprocess.run(
            curl_command, shell=True, env=environment, capture_output=True, check=True
        )
        assert json.loads(result.stdout)["choices"][0]["message"]["content"] == "it's $HOME `id`"
