"""No record of a server process has input values, whichever code writes it."""

import json
import subprocess
import sys

from tests.harness import make_user_messages

PROGRAM = """
import asyncio, logging, sys, threading, warnings
from dragoman.security.logging_config import configure_logging

VALUE = sys.argv[1]
library_log = logging.getLogger("library")
library_log.addHandler(logging.StreamHandler(sys.stdout))
library_log.propagate = False
configure_logging(as_json=True)

def raise_group(*_):
    try:
        try:
            {}[VALUE]
        except KeyError:
            open(VALUE)
    except OSError as cause:
        member = ZeroDivisionError(VALUE)
        member.add_note(VALUE)
        raise ExceptionGroup(VALUE, [member, SyntaxError(VALUE, (VALUE, 1, 1, VALUE))]) from cause

class FailingFinalizer:
    __del__ = raise_group

async def fail_in_task():
    raise ValueError(VALUE)

async def fail_in_event_loop():
    asyncio.get_running_loop().call_soon(raise_group, VALUE)
    asyncio.create_task(fail_in_task())
    await asyncio.sleep(0)

try:
    raise_group()
except Exception as error:
    logging.getLogger("dragoman_engine.core").error("step %d failed", 7, exc_info=error)
    library_log.exception(f"cannot parse {VALUE}")
asyncio.run(fail_in_event_loop())
logging.getLogger("uvicorn.error").error("Cancel %s running task(s), at %s", 3, VALUE)
logging.getLogger("uvicorn.error").error(OSError(2, VALUE))
warnings.warn(VALUE)
FailingFinalizer()
(thread := threading.Thread(target=raise_group, name=VALUE)).start()
thread.join()
raise_group()
"""


def test_records_keep_types_and_stacks_but_no_values():
    result = subprocess.run(
        [sys.executable, "-c", PROGRAM, "private text"], capture_output=True, text=True, timeout=60
    )
    assert "private" not in result.stdout + result.stderr
    assert "library logged a message at <string>:" in result.stdout
    records = [json.loads(line) for line in result.stderr.splitlines()]
    assert [record["message"].partition(" at <")[0] for record in records] == [
        "step 7 failed",
        "Exception in callback raise_group",
        "Task exception was never retrieved",
        "Cancel 3 running task(s), at ...",
        "FileNotFoundError: No such file or directory",
        "UserWarning",
        *["uncaught exception"] * 3,
    ]
    for record in records[0], records[1], *records[-3:]:
        for expected in "in raise_group", "KeyError", "FileNotFoundError", "| ZeroDivisionError":
            assert expected in record["trace"]


def test_notes_and_errors_are_logged_without_client_keys(tiny_gateway):
    log_length = len(tiny_gateway.log)
    chat_route = "/v1/chat/completions"
    for route, fields, expected_status in (
        ("/api/chat", {"private": 1, "options": {"private": 1, "num_predict": 1}}, 200),
        (chat_route, {"nvext": {"annotations": ["private"]}, "max_tokens": 1}, 200),
        (chat_route, {"n[4111111111111111]": 1}, 400),
        (chat_route, {"dragoman": {"private": 1}}, 400),
        (chat_route, {"logit_bias": {"private": "private"}}, 400),
        (chat_route, {"messages": [{"role": "private"}]}, 400),
    ):
        body = {"messages": make_user_messages("private")} | fields
        assert tiny_gateway.post(route, json=body).status_code == expected_status
    log = tiny_gateway.log[log_length:]
    assert ("private" in log, "41111111" in log) == (False, False)
    for expected in "on options.*, *", "on nvext.annotations", "at dragoman.*", "messages[0].role":
        assert expected in log
