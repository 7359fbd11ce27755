"""Measure JSON Schema enforcement on a corpus of lines with `name`, `schema` and `tests`.

python -m benchmarks.schemas verdicts CORPUS         run the labelled instances through the Matcher
python -m benchmarks.schemas walks CORPUS            search for dead ends by seeded random walks
python -m benchmarks.schemas speed CORPUS            compare compile and mask times with llguidance
python -m benchmarks.schemas generate CORPUS URL     validate the output of a `dragoman serve`
"""

import argparse
import ctypes
import gc
import json
import random
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal
from statistics import mean, median, quantiles
from time import perf_counter, process_time

import httpx
import jsonschema
from llguidance import LLMatcher
from referencing import Registry

from benchmarks.gateway_process import DEFAULT_MODEL
from benchmarks.random_walks import DeadEnd, generate_random_text
from dragoman.conformance.loader import load_cases
from dragoman.conformance.validators import SchemaValidator, ValidatorError
from dragoman.contract.errors import InvalidConstraint
from dragoman.grammar.compiler import compile_constraint
from dragoman.grammar.json_schema.compiler import get_guard_pointers, lower_schema
from dragoman.grammar.json_schema.values import parse_json
from dragoman.grammar.runtime.matcher import BYTE_TOKENIZER, Matcher
from dragoman.grammar.runtime.verifier import find_matcher_violations
from dragoman.text.tokenizer import Tokenizer

MAX_WALK_CHOICES = 150
MAX_TOKENS = 384
CONCURRENCY = 16


class OutcomeCounter(Counter):
    """Counts outcomes by label."""

    def record_outcome(self, outcome, case=None, detail=""):
        """Count `outcome`. Pass `case` for a failure, to print it immediately."""
        self[outcome] += 1
        if case:
            print(f"{outcome}: {case.name}: {str(detail)[-200:]}", flush=True)

    def print_summary(self, unit):
        print(f"\n{self.total()} {unit}")
        for outcome, count in self.most_common():
            print(f"{count:8} {count / self.total():8.2%}  {outcome}")


def check_labelled_instances(cases, _):
    case_outcomes, guarded_keywords = OutcomeCounter(), Counter()
    outcomes_by_validity = {True: OutcomeCounter(), False: OutcomeCounter()}
    for case in cases:
        try:
            spec = compile_constraint(case.constraint)
            texts = [instance.text for instance in case.instances]
            violations = find_matcher_violations(spec, texts)
        except InvalidConstraint as error:
            case_outcomes.record_outcome("schema rejected", case, error)
            for instance in case.instances:
                outcomes_by_validity[instance.is_valid].record_outcome("schema rejected")
            continue
        failures = {}
        for instance, violation in zip(case.instances, violations, strict=True):
            outcome = "rejected" if violation else "accepted"
            outcomes_by_validity[instance.is_valid].record_outcome(outcome)
            if instance.is_valid == bool(violation):
                label = "valid instance rejected" if instance.is_valid else "INVALID ACCEPTED"
                failures[label] = violation or instance.text
        if failures:
            label = min(failures)  # The more serious label is upper case, and sorts first.
            case_outcomes.record_outcome(label, case, failures[label])
        else:
            case_outcomes.record_outcome("passed")
        keywords = {pointer.rpartition("/")[2] for pointer in get_guard_pointers(spec)}
        guarded_keywords.update(keywords | {"any"} if keywords else ())
    case_outcomes.print_summary("cases")
    outcomes_by_validity[True].print_summary("valid instances")
    outcomes_by_validity[False].print_summary("invalid instances")
    print("\nschemas with guards:", dict(guarded_keywords.most_common()))


def run_random_walks(cases, options):
    outcomes = OutcomeCounter()
    for case in cases:
        try:
            matcher = Matcher.from_spec(compile_constraint(case.constraint), BYTE_TOKENIZER, {})
            generator = random.Random(f"{options.seed} {case.name}")
            text = generate_random_text(matcher, generator, MAX_WALK_CHOICES)
            if (suffix := matcher.compute_completion_tokens()) is None:
                outcomes.record_outcome("no completion found", case, text)
            elif not (all(map(matcher.consume_token, suffix)) and matcher.is_accepting):
                outcomes.record_outcome("completion rejected", case, text + bytes(suffix))
            elif violation := create_validator(case).find_violation(
                (text + bytes(suffix)).decode()
            ):
                outcomes.record_outcome("invalid", case, violation)
            else:
                outcomes.record_outcome("valid")
        except DeadEnd as error:
            outcomes.record_outcome("dead end", case, error)
        except InvalidConstraint as error:
            outcomes.record_outcome("schema rejected", case, error)
        except ValidatorError:
            outcomes.record_outcome("completed, but jsonschema-rs cannot compile the schema")
    outcomes.print_summary("walks")


def create_validator(case):
    return SchemaValidator(json.loads(case.constraint.source))


def measure_speed(cases, options):
    """Dragoman's compile time covers gateway and engine, from empty caches to the first mask."""
    tokenizer = Tokenizer.load(options.model)
    llguidance_tokenizer = tokenizer.llguidance_tokenizer
    bitmask = bytearray(-(-tokenizer.vocab_size // 32) * 4)
    address = ctypes.addressof(ctypes.c_char.from_buffer(bitmask))
    layout = {"item_separator": ", ", "key_separator": ": ", "whitespace_flexible": False}
    compile_times, baseline_compile_times, token_times, baseline_token_times = [], [], [], []

    def measure_tokens(token_ids, fill_mask, consume_token):
        for token_id in token_ids:
            start_time = perf_counter()
            fill_mask(address, len(bitmask))
            consume_token(token_id)
            yield perf_counter() - start_time

    for case in cases:
        start_time = process_time()
        grammar = LLMatcher.grammar_from_json_schema(case.constraint.source, overrides=layout)
        baseline = LLMatcher(llguidance_tokenizer, grammar, log_level=0)
        baseline.compute_bitmask()
        baseline_seconds, start_time = process_time() - start_time, process_time()
        try:
            spec = compile_constraint(case.constraint)
            matcher = Matcher.from_spec(spec, llguidance_tokenizer, tokenizer.special_tokens)
        except InvalidConstraint:
            continue
        if not baseline.is_error():
            compile_times.append(process_time() - start_time)
            baseline_compile_times.append(baseline_seconds)
            for text in [instance.text for instance in case.instances if instance.is_valid][:1]:
                canonical_text = lower_schema(spec.start).serialize_value(parse_json(text))
                token_ids = tokenizer.encode(canonical_text)
                if baseline.validate_tokens(token_ids) == len(token_ids):
                    token_times += measure_tokens(
                        token_ids, matcher.fill_mask, matcher.consume_token
                    )
                    baseline_token_times += measure_tokens(
                        token_ids, baseline.unsafe_compute_mask_ptr, baseline.consume_token
                    )
    title = f"cold compile of the {len(compile_times)} schemas that both accept, ms"
    print_comparison(title, compile_times, baseline_compile_times, 1e3)
    title = f"mask and advance for {len(token_times)} tokens, µs"
    print_comparison(title, token_times, baseline_token_times, 1e6)


def print_comparison(title, times, baseline_times, scale):
    print(f"\n{title}\n{'':8}{'Dragoman':>12}{'llguidance':>12}{'ratio':>8}")
    statistics = {
        "median": median,
        "p99": lambda values: quantiles(values, n=100)[98],
        "mean": mean,
    }
    for name, statistic in statistics.items():
        value, baseline = statistic(times) * scale, statistic(baseline_times) * scale
        print(f"{name:8}{value:12.2f}{baseline:12.2f}{value / baseline:8.2f}")


def generate_documents(cases, options):
    def send_request(case):
        body = {
            "model": "default",
            "messages": [{"role": "user", "content": "Write one realistic example as JSON."}],
            "guided_json": case.constraint.source,
            "max_tokens": MAX_TOKENS,
            "seed": options.seed,
            "dragoman": {"on_length": "close"},
        }
        return client.post("/v1/chat/completions", json=body)

    outcomes = OutcomeCounter()
    with (
        httpx.Client(base_url=options.url, timeout=600) as client,
        ThreadPoolExecutor(CONCURRENCY) as pool,
    ):
        for case, response in zip(cases, pool.map(send_request, cases), strict=True):
            if response.is_error:
                outcomes.record_outcome(f"error {response.status_code}", case, response.text)
                continue
            [choice] = response.json()["choices"]
            text, finish_reason = choice["message"]["content"], choice["finish_reason"]
            if violation := find_violation(case, text):
                outcomes.record_outcome(f"invalid, finish_reason {finish_reason}", case, violation)
            else:
                outcomes.record_outcome(f"valid, finish_reason {finish_reason}")
    outcomes.print_summary("documents")


def find_violation(case, text):
    """Validate against the original schema with jsonschema, then jsonschema-rs (with formats)."""
    try:
        schema = json.loads(case.constraint.source, parse_float=Decimal)
        value = json.loads(text, parse_float=Decimal)
        validator_class = jsonschema.validators.validator_for(schema)
        validator_class(schema, registry=Registry()).validate(value)
        return create_validator(case).find_violation(text)
    except ValidatorError:  # jsonschema-rs also fails on subschemas that the value never reaches.
        return None
    except (ValueError, jsonschema.ValidationError) as error:
        return str(error).partition("\n")[0]


COMMANDS = {
    "verdicts": check_labelled_instances,
    "walks": run_random_walks,
    "speed": measure_speed,
    "generate": generate_documents,
}


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("command", choices=COMMANDS)
    parser.add_argument("corpus")
    parser.add_argument("url", nargs="?", default="http://127.0.0.1:8080")
    parser.add_argument("--sample", type=int, help="number of random cases (generate: 200)")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--model", default=DEFAULT_MODEL, help="supplies the tokenizer for `speed`")
    options = parser.parse_args()
    cases = load_cases([options.corpus])
    if sample_size := options.sample or (200 if options.command == "generate" else None):
        cases = random.Random(options.seed).sample(cases, min(sample_size, len(cases)))
    gc.freeze()  # Otherwise garbage collections would scan the corpus inside the timed sections.
    COMMANDS[options.command](cases, options)


if __name__ == "__main__":
    main()
