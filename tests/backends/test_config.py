"""Parsing and validation of the backends' configuration."""

import pytest

from dragoman.backends.config import Config, ConfigError

CONFIG_TEXT = """
[models."qwen2.5"]
aliases = ["gpt-4o"]
replicas = [{ url = "http://127.0.0.1:1", instance_id = 7 }, { engine = ["--model", "m"] }]

[timeouts]
idle = 30
"""
BACKEND_SECTION = '[[backends]]\nurl = "http://127.0.0.1:1"\n'


@pytest.mark.parametrize("text", [CONFIG_TEXT, "\ufeff" + CONFIG_TEXT.replace("\n", "\r\n")])
def test_config_accepts_byte_order_mark_and_crlf(tmp_path, text):
    (path := tmp_path / "dragoman.toml").write_bytes(text.encode())
    config = Config.from_file(path)
    assert [(model, backend.name) for model, _, backend in config.iter_backends()] == [
        ("qwen2.5", "backend-7"),
        ("qwen2.5", "backend-1"),
    ]
    assert config.timeouts.idle == 30


@pytest.mark.parametrize(
    ("text", "message_pattern"),
    [
        ("", "needs at least one entry in `models` or `backends`"),
        ("[models", "line 1|end of document"),
        (BACKEND_SECTION + 'key = "sk-secret"', r"`backends\[0\].key`: unknown key"),
        (BACKEND_SECTION + 'profile = "vlm"', r"`backends\[0\].profile`: .*'vllm'"),
        (
            BACKEND_SECTION + 'key_env = "NO_SUCH_VARIABLE"',
            r"`backends\[0\]`: `key_env` .* not set",
        ),
        (BACKEND_SECTION + 'key_env = "sk-secret"', r"`backends\[0\].key_env`"),
        (BACKEND_SECTION + 'key_env = "hf_secret"', r"`backends\[0\]`: `key_env` .* not set"),
        (BACKEND_SECTION + "engine = []", "either `url` or `engine`"),
        (BACKEND_SECTION + BACKEND_SECTION + "instance_id = 0", "`instance_id`: 0 is used 2 times"),
        (
            BACKEND_SECTION + BACKEND_SECTION + 'name = "backend-0"',
            "`name`: 'backend-0' is used 2 times",
        ),
        (BACKEND_SECTION + '[timeouts]\nidle = "30"', "`timeouts.idle`"),
        (BACKEND_SECTION + "[routing]\nattempts = 0", "`routing.attempts`: .* 1"),
        ('[[backends]]\nurl = "localhost:1"', r"`backends\[0\].url`"),
        ('[[backends]]\nurl = "http://me:sk-secret@127.0.0.1"', "cannot contain a user"),
        (
            CONFIG_TEXT.replace('aliases = ["gpt-4o"]', 'fallbacks = ["x"]'),
            "`models.qwen2.5.fallbacks`",
        ),
        (CONFIG_TEXT.replace("gpt-4o", "qwen2.5"), "`aliases`: 'qwen2.5'"),
    ],
)
def test_config_error_names_key_and_hides_secrets(tmp_path, text, message_pattern):
    (path := tmp_path / "dragoman.toml").write_text(text)
    with pytest.raises(ConfigError, match=message_pattern) as error_info:
        Config.from_file(path)
    assert "secret" not in str(error_info.value)


def test_missing_config_file_error_names_path(tmp_path):
    with pytest.raises(ConfigError, match=r"absent\.toml"):
        Config.from_file(tmp_path / "absent.toml")


def test_cli_options_without_backend_configure_engine():
    [(model, _, backend)] = Config.from_cli_options(
        model="m", engine_args=["--threads", "2"]
    ).iter_backends()
    assert (model, backend.engine) == ("m", ["--model", "m", "--threads", "2"])
