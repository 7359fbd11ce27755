"""`dragoman conformance` without `--url`, which tests the compiler."""

from tests.backends.fake_backends import FakeBackend


def make_tests(valid=(), invalid=()):
    tests = [(True, data) for data in valid] + [(False, data) for data in invalid]
    return {"tests": [{"valid": label, "data": data} for label, data in tests]}


async def test_compiler_enforces_every_builtin_case(run_conformance):
    run = await run_conformance("--profile", "llama.cpp", "--profile", "Ollama")
    assert {name for name, verdict in run.verdicts.items() if verdict != "enforced"} == set()
    assert (run.exit_code, run.results["json/enum"]["unenforced"]) == (0, {})
    unique_items_result = run.results["json/uniqueItems"]
    assert unique_items_result["guarded"] == ["uniqueItems"]
    assert unique_items_result["unenforced"]["ollama"] == ["uniqueItems"]
    assert run.results["gbnf/recursion"]["unenforced"] == {"ollama": ["all of it"]}


async def test_cases_are_selected_by_name_group_or_glob(run_conformance):
    run = await run_conformance("--only", "lark", "--only", "regex/d*", "--skip", "lark/rules")
    assert list(run.verdicts) == ["regex/dot", "lark/terminals", "lark/recursion"]


async def test_label_mismatch_reports_shortest_instance(run_conformance):
    accepted = await run_conformance({"regex": "a+"} | make_tests(["b"], ["aaa", "aa", "c"]))
    assert (accepted.result["verdict"], accepted.result["example"]) == ("violated", "aa")
    rejected = await run_conformance({"choice": ["a"]} | make_tests(["a", "bb", "b"]))
    assert (rejected.result["verdict"], rejected.result["example"]) == ("refused", "b")
    assert (accepted.exit_code, rejected.exit_code) == (1, 1)


async def test_label_that_validators_contradict_is_ignored_with_warning(run_conformance):
    run = await run_conformance({"schema": {"format": "date"}} | make_tests(["May 17"]))
    assert (run.exit_code, run.result["remarks"]) == (
        0,
        ["labels that the validators contradict: 1"],
    )


async def test_compile_error_fails_run_with_message(run_conformance):
    run = await run_conformance({"type": "strnig"})
    assert (run.exit_code, run.result["verdict"]) == (1, "refused")
    assert "strnig" in run.stdout
    assert (await run_conformance({"type": "strnig"}, "--fail-on", "violated")).exit_code == 0


async def test_remote_reference_is_never_fetched(run_conformance, start_backend):
    class SchemaServer(FakeBackend):
        async def handle_request(self, request):
            self.requests.append(request.path)
            return await super().handle_request(request)

    schema_server, server = (
        await start_backend(SchemaServer()),
        await start_backend(FakeBackend("1")),
    )
    for key in ("$ref", "$schema"):
        schema = {key: f"{schema_server.url}/number.json"}
        await run_conformance(schema)
        await run_conformance(schema, "--url", server.url)
    run = await run_conformance({"$ref": f"{schema_server.url}/number.json"}, "--url", server.url)
    assert (run.result["verdict"], schema_server.requests) == ("errored", [])
    assert "cannot be validated" in run.result["detail"]


async def test_misspelt_keyword_is_reported_for_a_passing_case(run_conformance):
    run = await run_conformance({"type": "string", "maxLenght": 3})
    [note] = run.result["remarks"]
    assert "`maxLenght` at #, which has no effect: did you mean `maxLength`?" in note
    assert (run.exit_code, note in run.stdout) == (0, True)
