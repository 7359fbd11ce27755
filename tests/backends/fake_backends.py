"""Fakes of the servers that CI cannot run. Each rejects or ignores what the real server does."""

import json
import re
from itertools import count

from aiohttp import web

from tests.backends.random_generator import generate_random_text

DEFAULT_TEXT = "one two three four five"


class HttpError(Exception):
    """Rejects a request. FakeBackend sends the message in the server's error format."""


def reject_unless(condition, message):
    if not condition:
        raise HttpError(message)


def iter_subschemas(schema):
    yield schema
    for key in ("properties", "$defs"):
        for child in schema.get(key, {}).values():
            yield from iter_subschemas(child)
    for child in (*schema.get("anyOf", ()), *schema.get("prefixItems", ()), schema.get("items")):
        if isinstance(child, dict):
            yield from iter_subschemas(child)


def remove_keywords(schema, *keywords):
    """Return the schema that a grammar engine enforces if it ignores `keywords`.

    `additionalProperties` defaults to false in an object with `properties`.
    """
    schema = json.loads(json.dumps(schema))
    for subschema in iter_subschemas(schema):
        for keyword in keywords:
            subschema.pop(keyword, None)
        if "properties" in subschema:
            subschema.setdefault("additionalProperties", False)
    return schema


UNENFORCED_KEYWORDS = ("not", "if", "then", "else", "uniqueItems", "contains", "allOf", "oneOf")


class FakeBackend:
    """An OpenAI-compatible server that supports the standard fields and ignores the rest."""

    owner = "somebody"
    error_status = 400
    supports_continuous_usage = False

    def __init__(self, *outputs, model="smol"):
        self.outputs = list(outputs)
        """Returned in order regardless of the constraint, and the last one repeats. With None or
        an empty list, the output is random text that matches the constraint."""
        self.model = model
        self.requests = []
        self.headers = []
        self._seeds = count()

    @property
    def static_routes(self):
        return {"/v1/models": {"data": [{"id": self.model, "owned_by": self.owner}]}}

    @property
    def post_handlers(self):
        return {
            "/v1/chat/completions": self.handle_completion,
            "/v1/completions": self.handle_completion,
        }

    async def start(self, port=0):
        self._runner = web.ServerRunner(web.Server(self.handle_request), shutdown_timeout=0.01)
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", port).start()
        self.port = self._runner.addresses[0][1]
        self.url = f"http://127.0.0.1:{self.port}"
        return self

    async def stop(self):
        await self._runner.cleanup()

    async def handle_request(self, request):
        if request.method == "GET" and request.path in self.static_routes:
            return web.json_response(self.static_routes[request.path])
        if request.method != "POST" or request.path not in self.post_handlers:
            return web.Response(status=404)
        body = await request.json()
        try:
            return await self.post_handlers[request.path](request, body)
        except HttpError as error:
            return web.json_response(self.build_error_body(str(error)), status=self.error_status)

    def build_error_body(self, message):
        return {"error": {"message": message, "type": "invalid_request_error"}}

    def validate_request(self, body):
        """Return the language and source of the enforced constraint, or None. May raise."""
        reject_unless(len(body.get("stop", ())) <= 4, "too many stop strings")
        return self.parse_response_format(body) if "messages" in body else None

    def parse_response_format(self, body):
        if schema := body.get("response_format", {}).get("json_schema", {}).get("schema"):
            return "json", remove_keywords(schema, *UNENFORCED_KEYWORDS)
        return None

    def generate_tokens(self, request, body, constraint):
        """Record the request, and return the next output split into token texts."""
        self.requests.append(body)
        self.headers.append(request.headers)
        output = self.outputs.pop(0) if self.outputs[1:] else next(iter(self.outputs), None)
        if output is None and constraint:
            output = generate_random_text(*constraint, next(self._seeds))
        elif output is None:
            output = DEFAULT_TEXT
        return re.findall(r"\s*\S{1,5}|\s+", output)

    def apply_stop_conditions(self, token_texts, stop_strings, max_tokens):
        """Return the remaining token texts, and the response fields that report the finish."""
        text = "".join(token_texts[:max_tokens])
        for stop in stop_strings:
            if stop in text:
                return [text.partition(stop)[0]], {
                    "finish_reason": "stop"
                } | self.report_stop_string(stop)
        return token_texts[:max_tokens], {
            "finish_reason": "length" if token_texts[max_tokens:] else "stop"
        }

    def report_stop_string(self, stop):
        return {}

    async def handle_completion(self, request, body):
        is_chat, constraint = "messages" in body, self.validate_request(body)
        max_tokens = body.get("max_completion_tokens") or body.get(
            "max_tokens", None if is_chat else 16
        )
        outputs = [
            self.apply_stop_conditions(
                self.generate_tokens(request, body, constraint),
                body.get("stop", ()),
                max_tokens or 9999,
            )
            for _ in range(body.get("n", 1))
        ]
        usage = {"prompt_tokens": 7, "completion_tokens": sum(len(texts) for texts, _ in outputs)}

        def make_choice(index, key, text):
            return {"index": index} | ({key: {"content": text}} if is_chat else {"text": text})

        if not body.get("stream"):
            choices = [
                make_choice(index, "message", "".join(token_texts)) | finish_fields
                for index, (token_texts, finish_fields) in enumerate(outputs)
            ]
            return web.json_response({"choices": choices, "usage": usage})
        options, chunks = body.get("stream_options", {}), []
        for index, (token_texts, finish_fields) in enumerate(outputs):
            for token_count, token_text in enumerate(token_texts, 1):
                chunks.append({"choices": [make_choice(index, "delta", token_text)]})
                if self.supports_continuous_usage and options.get("continuous_usage_stats"):
                    chunks[-1]["usage"] = usage | {"completion_tokens": token_count}
            chunks.append({"choices": [make_choice(index, "delta", "") | finish_fields]})
        return make_sse_response(*chunks, {"choices": [], "usage": usage}, "[DONE]")


def encode_sse_events(*events):
    texts = (event if isinstance(event, str) else json.dumps(event) for event in events)
    return "".join(f"data: {text}\n\n" for text in texts).encode()


def make_sse_response(*events):
    return web.Response(body=encode_sse_events(*events), content_type="text/event-stream")


STANDARD_FIELDS = {
    *("model", "messages", "prompt", "stream", "stream_options", "response_format", "seed", "n"),
    *("temperature", "top_p", "frequency_penalty", "presence_penalty", "logit_bias", "stop"),
    *("max_tokens", "max_completion_tokens", "logprobs", "top_logprobs", "reasoning_effort"),
    *("tools", "tool_choice", "parallel_tool_calls"),
}


class OpenAI(FakeBackend):
    """Rejects unknown fields, and schemas outside the subset of OpenAI's strict mode."""

    @property
    def static_routes(self):
        owners = {self.model: "system", "whisper-1": "openai"}
        models = [{"id": model, "owned_by": owner} for model, owner in owners.items()]
        return {"/v1/models": {"data": models}}

    def validate_request(self, body):
        reject_unless(
            body.keys() <= STANDARD_FIELDS, f"unrecognized: {body.keys() - STANDARD_FIELDS}"
        )
        if json_schema := body.get("response_format", {}).get("json_schema"):
            reject_unless(
                json_schema["schema"].get("type") == "object", "the root must be an object"
            )
            for subschema in iter_subschemas(json_schema["schema"]):
                reject_unless(
                    not subschema.keys() & set(UNENFORCED_KEYWORDS), "a keyword is not permitted"
                )
                reject_unless(
                    subschema.keys() & {"type", "anyOf", "$ref"}, "a schema must have a type"
                )
                if subschema.get("type") == "object":
                    reject_unless(
                        subschema.get("additionalProperties") is False, "objects must be closed"
                    )
                    reject_unless(
                        set(subschema["required"]) == set(subschema["properties"]),
                        "all are required",
                    )
        return super().validate_request(body) if not json_schema or json_schema["strict"] else None


def get_single_constraint(fields, **field_names):
    """Return the one constraint in `fields`. `field_names` maps a language to its field."""
    constraints = [
        (language, fields[name]) for language, name in field_names.items() if name in fields
    ]
    reject_unless(len(constraints) <= 1, "only one constraint may be given")
    for language, source in constraints:
        if language == "json":
            source = remove_keywords(
                json.loads(source) if isinstance(source, str) else source, *UNENFORCED_KEYWORDS
            )
        return language, source
    return None


GUIDED_FIELDS = {"json": "guided_json", "regex": "guided_regex", "gbnf": "guided_grammar"}


class Vllm(FakeBackend):
    """vLLM 0.12 or later, which reads constraints from `structured_outputs`."""

    owner, version, parses_tools = "vllm", "0.12.0", False
    supports_continuous_usage = True

    @property
    def static_routes(self):
        return super().static_routes | {"/version": {"version": self.version}, "/health": {}}

    def validate_request(self, body):
        reject_unless(
            body.get("stream") or "stream_options" not in body, "stream_options requires stream"
        )
        reject_unless(
            self.parses_tools or body.get("tool_choice") != "auto", "requires a tool parser"
        )
        reject_unless(
            body.get("min_tokens", 0) <= (body.get("max_tokens") or 9999), "min_tokens is high"
        )
        reject_unless(body.get("n", 1) == 1 or body["temperature"], "n must be 1 when greedy")
        reject_unless(0 < body["top_p"] <= 1, "top_p must be in (0, 1]")
        outputs = body.get("structured_outputs", {})
        return get_single_constraint(outputs, json="json", regex="regex", gbnf="grammar")

    def report_stop_string(self, stop):
        return {"stop_reason": stop}


class OldVllm(Vllm):
    """vLLM before 0.12, which reads constraints from `guided_*`."""

    version = "0.10.2"

    def validate_request(self, body):
        super().validate_request(body)
        reject_unless(body["top_k"] != 0, "top_k must be -1 or at least 1")
        return get_single_constraint(body, **GUIDED_FIELDS)


class Nim(Vllm):
    """NVIDIA NIM 2, which has vLLM's request format."""

    release = "2.0.1"

    @property
    def static_routes(self):
        return super().static_routes | {
            "/v1/version": {"release": self.release},
            "/v1/health/ready": {},
        }


class OldNim(Nim):
    """NVIDIA NIM 1, which accepts extensions only inside `nvext`."""

    release = "1.8.0"

    def validate_request(self, body):
        reject_unless(body.keys() <= STANDARD_FIELDS | {"nvext"}, "extra inputs are not permitted")
        return get_single_constraint(body["nvext"], **GUIDED_FIELDS)


class Sglang(FakeBackend):
    """SGLang, which reads constraints from `json_schema`, `regex` and `ebnf`."""

    owner, supports_continuous_usage = "sglang", True

    @property
    def static_routes(self):
        return super().static_routes | {"/get_server_info": {"version": "0.5.3"}, "/health": {}}

    def build_error_body(self, message):
        return {"object": "error", "message": message, "type": "BadRequestError", "code": 400}

    def validate_request(self, body):
        reject_unless(body["top_k"] == -1 or body["top_k"] >= 1, "top_k must be -1 or at least 1")
        reject_unless(isinstance(body.get("json_schema", ""), str), "json_schema must be a string")
        reject_unless(
            "messages" in body or body.get("max_tokens", 16), "max_tokens must be positive"
        )
        constraint = get_single_constraint(body, json="json_schema", regex="regex", gbnf="ebnf")
        return constraint or self.parse_response_format(body)

    def report_stop_string(self, stop):
        return {"matched_stop": stop}


class Dynamo(FakeBackend):
    """NVIDIA Dynamo's frontend with one worker. It rejects unknown fields."""

    owner, worker_id = "nvidia", 2**63 + 5

    @property
    def static_routes(self):
        health = {
            "status": "healthy",
            "endpoints": [],
            "instances": [{"instance_id": self.worker_id}],
        }
        return super().static_routes | {"/health": health}

    def build_error_body(self, message):
        return {"message": message, "type": "Bad Request", "code": 400}

    def validate_request(self, body):
        known_fields = STANDARD_FIELDS | {
            *GUIDED_FIELDS.values(),
            "guided_decoding_backend",
            "nvext",
        }
        known_fields |= {"ignore_eos", "top_k", "min_p", "repetition_penalty", "min_tokens"}
        known_fields |= {"skip_special_tokens", "stop_token_ids", "allowed_token_ids"}
        reject_unless(
            body.keys() <= known_fields, f"Unsupported parameter(s): {body.keys() - known_fields}"
        )
        nvext_fields = {"backend_instance_id", "max_thinking_tokens", "annotations", "token_data"}
        reject_unless(body.get("nvext", {}).keys() <= nvext_fields, "unknown field in nvext")
        reject_unless(0 < body["repetition_penalty"] <= 2, "repetition_penalty must be in (0, 2]")
        return get_single_constraint(body, **GUIDED_FIELDS)


class OldTgi(FakeBackend):
    """TGI 1, which has no chat endpoint and no constraints."""

    version, error_status = "1.1.0", 422

    @property
    def static_routes(self):
        limits = {"max_best_of": 2, "max_stop_sequences": 4, "max_total_tokens": 2048}
        info = {"model_id": self.model, "version": self.version, "validation_workers": 2}
        return {"/info": info | limits, "/health": {}}

    @property
    def post_handlers(self):
        return {"/generate": self.handle_generate, "/generate_stream": self.handle_generate}

    def build_error_body(self, message):
        return {"error": f"Input validation error: {message}", "error_type": "validation"}

    def validate_request(self, parameters):
        for name in ("temperature", "top_k", "repetition_penalty", "max_new_tokens"):
            reject_unless(parameters.get(name, 1) > 0, f"`{name}` must be strictly positive")
        for name in ("top_p", "typical_p"):
            reject_unless(0 < parameters.get(name, 0.5) < 1, f"`{name}` must be > 0.0 and < 1.0")
        reject_unless(parameters.get("seed", 0) >= 0, "invalid value for u64")
        reject_unless(
            len(parameters.get("stop", ())) <= 4, "`stop` supports up to 4 stop sequences"
        )

    def apply_stop_conditions(self, token_texts, stop_strings, max_tokens):
        """TGI matches a stop string only at the end of a token, and keeps it in the text."""
        for end in range(1, min(len(token_texts), max_tokens) + 1):
            if "".join(token_texts[:end]).endswith(tuple(stop_strings)):
                return token_texts[:end], {"finish_reason": "stop_sequence"}
        return token_texts[:max_tokens], {
            "finish_reason": "length" if token_texts[max_tokens:] else "eos_token"
        }

    async def handle_generate(self, request, body):
        is_streaming, parameters = request.path.endswith("stream"), body["parameters"]
        try:
            reject_unless(body["inputs"], "`inputs` cannot be empty")
            reject_unless(
                parameters.get("max_new_tokens", 0) <= 2048, "`max_new_tokens` must be <= 2048"
            )
            token_texts = self.generate_tokens(request, body, self.validate_request(parameters))
        except HttpError as error:
            if is_streaming:
                return make_sse_response(self.build_error_body(str(error)))
            raise
        max_tokens = parameters.get("max_new_tokens", 20 if self.version == "1.1.0" else 2048)
        token_texts, finish_fields = self.apply_stop_conditions(
            token_texts, parameters.get("stop", ()), max_tokens
        )
        tokens = [
            {"id": 9, "text": token_text, "logprob": -0.5, "special": False}
            for token_text in token_texts
        ]
        if finish_fields["finish_reason"] == "eos_token":
            tokens.append({"id": 2, "text": "</s>", "logprob": -0.1, "special": True})
        details = finish_fields | {"generated_tokens": len(tokens), "seed": parameters.get("seed")}
        final_event = {"generated_text": "".join(token_texts), "details": details}
        if not is_streaming:
            return web.json_response(
                final_event | {"details": details | {"prefill": [], "tokens": tokens}}
            )
        events = [{"token": token, "generated_text": None, "details": None} for token in tokens]
        return make_sse_response(*events[:-1], events[-1] | final_event)


class Tgi(OldTgi):
    """TGI 3, which adds chat, JSON schemas and regexes."""

    version = "3.3.6"

    @property
    def post_handlers(self):
        is_chat = {
            "/v1/chat/completions": self.handle_completion,
            "/chat_tokenize": self.handle_chat_tokenize,
        }
        return super().post_handlers | is_chat

    async def handle_chat_tokenize(self, request, body):
        text = "<s>" + "".join(
            f"[{message['role']}]{message['content']}" for message in body["messages"]
        )
        tokens = [{"id": 9, "text": token_text} for token_text in re.findall(".{1,4}", text, re.S)]
        return web.json_response({"templated_text": text, "tokenize_response": tokens})

    def validate_request(self, fields):
        if "messages" in fields:
            reject_unless(fields["model"] == "tgi", "no such adapter")
            reject_unless(isinstance(fields.get("logit_bias", []), list), "expected a sequence")
            penalty = {"repetition_penalty": fields.get("presence_penalty", -1) + 2}
            fields = fields | penalty | {"temperature": fields.get("temperature") or 1}
        super().validate_request(fields)
        match fields.get("grammar") or fields.get("response_format"):
            case {"type": "json", "value": schema}:
                reject_unless("properties" in schema, "grammar must have a 'properties' field")
                bounds = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum")
                return "json", remove_keywords(schema, *UNENFORCED_KEYWORDS, *bounds, "multipleOf")
            case {"type": "regex", "value": pattern}:
                return "regex", pattern
            case other:
                reject_unless(other is None, "unknown variant of grammar")
                return None
