"""API keys, their per-key limits, and the origin and host checks."""

import asyncio

import pytest

from dragoman.contract.errors import Forbidden
from dragoman.server.auth import Authenticator
from dragoman.server.routes import ROUTES
from dragoman.server.settings import Settings
from tests.backends.factories import wait_until
from tests.harness import assert_success, run_cli
from tests.server.conftest import BLOCKING_REQUEST, CHAT_ROUTE, HELLO_REQUEST


@pytest.fixture
def create_keyed_gateway(create_gateway, monkeypatch):
    """Return a function that starts a gateway with keys for ann, who gets `limits`, and bob."""
    monkeypatch.setenv("ANN", "ann-secret")
    monkeypatch.setenv("BOB", "bob-secret")

    def start(**limits):
        return create_gateway(
            keys=[{"name": "ann", "key_env": "ANN"} | limits, {"name": "bob", "key_env": "BOB"}]
        )

    return start


def make_auth_header(name):
    return {"authorization": f"Bearer {name}-secret"}


def post_chat(gateway, key_name, body=HELLO_REQUEST):
    return gateway.post(CHAT_ROUTE, json=body, headers=make_auth_header(key_name))


async def test_every_route_except_health_requires_a_key(create_keyed_gateway, backend):
    gateway = await create_keyed_gateway()
    for headers in {}, make_auth_header("eve"), {"authorization": "ann-secret"}, {"x-api-key": ""}:
        response = await gateway.post(CHAT_ROUTE, json=HELLO_REQUEST, headers=headers)
        assert (response.status_code, response.headers["www-authenticate"]) == (401, "Bearer")
    for route in "/metrics", "/v1/models", "/info", "/props", "/api/tags", "/dragoman/info":
        assert (await gateway.get(route)).status_code == 401
    assert assert_success(await gateway.get("/health"))
    assert assert_success(await post_chat(gateway, "ann"))
    assert assert_success(
        await gateway.post(CHAT_ROUTE, json=HELLO_REQUEST, headers={"x-api-key": "bob-secret"})
    )
    assert "secret" not in str(backend.headers) + str(backend.requests)


async def test_key_is_restricted_to_its_models(create_keyed_gateway):
    gateway = await create_keyed_gateway(models=["large"])
    models = assert_success(await gateway.get("/v1/models", headers=make_auth_header("ann")))
    assert [model["id"] for model in models["data"]] == ["large"]
    assert assert_success(await post_chat(gateway, "ann", HELLO_REQUEST | {"model": "large"}))
    for route in CHAT_ROUTE, f"/dragoman/explain{CHAT_ROUTE}", "/tokenize":
        for model in "default", "other":
            response = await gateway.post(
                route, json=HELLO_REQUEST | {"model": model}, headers=make_auth_header("ann")
            )
            assert response.status_code == 403
            assert "small" not in response.text


async def test_rate_limit_sets_retry_after(create_keyed_gateway):
    gateway = await create_keyed_gateway(requests_per_minute=2)
    responses = [await post_chat(gateway, "ann") for _ in range(3)]
    assert [response.status_code for response in responses] == [200, 200, 429]
    assert 20 < int(responses[2].headers["retry-after"]) <= 30
    assert assert_success(await post_chat(gateway, "bob"))


async def test_concurrency_slot_is_released_after_the_response(create_keyed_gateway, backend):
    gateway = await create_keyed_gateway(concurrency=1)
    blocked_request = asyncio.create_task(post_chat(gateway, "ann", BLOCKING_REQUEST))
    await wait_until(lambda: backend.blocked_count)
    assert (await post_chat(gateway, "ann")).status_code == 429
    backend.release_event.set()
    assert assert_success(await blocked_request)
    assert assert_success(await post_chat(gateway, "ann"))


async def test_keys_never_share_a_prefix_cache(create_keyed_gateway, backend):
    gateway = await create_keyed_gateway()
    for name, salt in ("ann", None), ("bob", None), ("bob", "ann:"), ("ann", None):
        assert assert_success(await post_chat(gateway, name, HELLO_REQUEST | {"cache_salt": salt}))
    salts = [request["cache_salt"] for request in backend.requests]
    assert len(set(salts)) == 3
    assert salts[0] == salts[3]


async def test_only_same_origin_and_configured_origins_are_allowed(create_gateway):
    gateway = await create_gateway(origins=["https://app.example.org"])

    def post_with_headers(**headers):
        return gateway.post(CHAT_ROUTE, json=HELLO_REQUEST, headers=headers)

    assert assert_success(await post_with_headers(origin=str(gateway.base_url)))
    allowed = await post_with_headers(origin="https://app.example.org")
    assert allowed.headers["access-control-allow-origin"] == "https://app.example.org"
    assert assert_success(allowed)
    assert (await post_with_headers(origin="https://other.example.org")).status_code == 403
    assert (await post_with_headers(origin="null")).status_code == 403
    assert (
        await post_with_headers(origin="http://rebound.example.org", host="rebound.example.org")
    ).status_code == 403


async def test_keyless_gateway_rejects_a_foreign_host_on_every_route(create_gateway):
    gateway = await create_gateway()
    routes = [(spec.method, spec.path) for spec in ROUTES]
    for method, path in *routes, ("GET", "/openapi.json"), ("GET", "/none"), ("PUT", "/live"):
        response = await gateway.request(method, path, headers={"host": "other.example:8080"})
        assert response.status_code == 403
        assert "add `http://other.example:8080` to `origins`" in response.text


async def test_keyless_gateway_accepts_only_loopback_names_and_origin_hosts(create_gateway):
    gateway = await create_gateway(origins=["https://App.example.org"])
    allowed = ["localhost", "LOCALHOST.:80", "a.localhost", "127.0.0.2:1", "[::1]:8080", "[::1]"]
    allowed += ["app.example.org", "app.example.org:8080"]
    rejected = ["localhost.example.org", "127.0.0.1.example.org", "notlocalhost", "10.0.0.1", ""]
    rejected += ["localhost:80@example.org", "[::1].example.org", "x.app.example.org", "0.0.0.0"]
    statuses = {
        host: (await gateway.get("/v1/models", headers={"host": host})).status_code
        for host in allowed + rejected
    }
    assert statuses == dict.fromkeys(allowed, 200) | dict.fromkeys(rejected, 403)


async def test_host_is_not_checked_with_a_key_or_a_wildcard_origin(
    create_keyed_gateway, create_gateway
):
    headers = {"host": "gateway:8080"} | make_auth_header("ann")
    for gateway in await create_keyed_gateway(), await create_gateway(origins=["*"]):
        assert assert_success(await gateway.get("/v1/models", headers=headers))


def test_host_is_not_checked_beyond_loopback():
    settings = Settings.from_cli_options(["http://127.0.0.1:1"], None)
    Authenticator(settings, listen_host="0.0.0.0").check_host({b"host": b"gateway:8080"})


def test_allowed_hosts_enables_the_host_check_beyond_loopback():
    settings = Settings.from_cli_options(["http://127.0.0.1:1"], None)
    settings = settings.model_copy(update={"allowed_hosts": ["Gateway"]})
    authenticator = Authenticator(settings, listen_host="0.0.0.0")
    for host in b"gateway:8080", b"localhost:8080", b"172.18.0.2:8080":
        authenticator.check_host({b"host": host})
    with pytest.raises(Forbidden, match=r"other\.example"):
        authenticator.check_host({b"host": b"other.example:8080"})


@pytest.mark.parametrize("command", [["serve"], ["engine", "--model", "any"]])
def test_public_host_without_a_key_fails_at_startup(command):
    result = run_cli(*command, "--host", "0.0.0.0")
    assert result.returncode == 1
    assert "--no-auth" in result.stderr
