"""Mutation fuzzer for the parsers: each mutant must be rejected or compile to a usable spec.

The test suite runs 200 mutants. To run more: python -m tests.grammar.syntax.fuzz SECONDS [FILE]...
"""

import json
import re
import sys
import time
from itertools import count
from pathlib import Path
from random import Random

from dragoman.contract.errors import InvalidConstraint
from dragoman.grammar.compiler import Constraint, compile_constraint
from dragoman.grammar.emitters.gbnf import to_gbnf
from dragoman.grammar.emitters.lark import to_lark
from dragoman.grammar.parsers import parse_grammar
from dragoman.grammar.parsers.grammar_spec import parse_grammar_spec
from dragoman.grammar.regex.printer import to_regex
from tests.grammar.sample_grammars import (
    ARITHMETIC_GBNF,
    ASSIGNMENTS_LARK,
    SQL_LARK,
    make_triggered_tags,
)

SEED_CORPUS = [
    ("regex", r"(?i)^(?=.*\d)(?!adm)[a-z\d_-]{3,8}(?<!x)\b|\p{Lu}+?$"),
    ("regex", r"(?x)(?P<q>['\"]) (?:[^\\] | \\.)*+ (?P=q) \Q.*\E [[:alpha:]\x41-\u00e9]{,2} # c"),
    ("regex", r"(?m)(^(a|b\B)*$\n?){1,3}(?>c|cd)\1"),
    ("grammar", ARITHMETIC_GBNF),
    ("grammar", 'root ::= <a> !</a>* </a> x{1,3}\nx ::= x "\\x41"? | [^a-c\\]] root . | ""'),
    ("grammar", ASSIGNMENTS_LARK),
    ("grammar", SQL_LARK),
    (
        "grammar",
        'start: h A ~ 1..2 | %json {"enum": [1]}\nh[lazy]: /.*/ "x"i\nA: /.+?;/ & ~"a".."c"',
    ),
    ("structural_tag", json.dumps({"format": make_triggered_tags(at_least_one=True)})),
]
DICTIONARY = [
    *"()[]{}|*+?^$.\\\"'/~&!<>,-:#% \n\0é🦔\ud800",
    *[r"\b", r"\1", r"\U0010ffff", r"\x00", "{0}", "{9999}", "{2,}", "(?=", "(?<!", "(?i)", "[^]"],
    *['""', "()", "::=", "root", "start", "%ignore ", "%regex {}", "null", "[]", "-1"],
]


def generate_mutant(random, corpus):
    """Apply up to four random deletions, insertions or splices to an entry of `corpus`."""
    kind, text = random.choice(corpus)
    for _ in range(random.choice([1, 1, 2, 4])):
        donor = random.choice([text, text, random.choice(corpus)[1]])
        start, offset = random.randrange(len(donor) + 1), random.randrange(len(text) + 1)
        insertion = random.choice(
            ["", random.choice(DICTIONARY), donor[start : start + random.randrange(20)]]
        )
        text = text[:offset] + insertion + text[offset + random.choice([0, 0, 1, 3, 12]) :]
    return Constraint(kind, text)


def check_constraint(constraint):
    """Return whether `constraint` compiles. If so, check its serialization and every emitter."""
    try:
        spec = compile_constraint(constraint)
    except InvalidConstraint as error:
        if "cannot be enforced" in error.message and "%regex" not in constraint.source:
            raise
        return False
    assert parse_grammar_spec(spec.serialized.decode()) == spec
    assert to_lark(spec).text.encode()
    if gbnf := to_gbnf(spec):
        parse_grammar(gbnf.text)
    if regex := to_regex(spec):
        re.compile(regex.text)
    return True


if __name__ == "__main__":
    corpus = SEED_CORPUS + [("grammar", Path(name).read_text()) for name in sys.argv[2:]]
    deadline = time.monotonic() + float(sys.argv[1])
    accepted_count = max_seconds = 0
    for mutant_count in count(1):
        constraint, start_time = generate_mutant(Random(), corpus), time.process_time()
        try:
            accepted_count += check_constraint(constraint)
        except Exception as error:
            print(f"{error!r:.200} from {constraint}")
        max_seconds = max(max_seconds, time.process_time() - start_time)
        if time.monotonic() > deadline:
            print(f"{mutant_count} mutants, {accepted_count} accepted, slowest {max_seconds:.1f} s")
            break
