"""Front end for a choice constraint: the output must equal one string of a list."""

from collections.abc import Collection

from dragoman.contract.errors import InvalidConstraint
from dragoman.contract.grammar_spec import Alternatives, GrammarSpec, Literal
from dragoman.grammar.regex.limits import MAX_SHORTEST_MATCH_LENGTH, check_limit
from dragoman.grammar.regex.scanner import SURROGATE

MAX_CHOICES = 20_000
MAX_CHARACTERS = 1_000_000


def parse_choice(options: Collection[str]) -> GrammarSpec:
    if not options:
        raise InvalidConstraint("must have at least one entry")
    check_limit("entries", len(options), MAX_CHOICES)
    check_limit("characters in total", len(text := "".join(options)), MAX_CHARACTERS)
    check_limit("characters in one entry", max(map(len, options)), MAX_SHORTEST_MATCH_LENGTH)
    if SURROGATE.search(text):
        raise InvalidConstraint("contains an unpaired surrogate")
    return GrammarSpec(Alternatives(tuple(map(Literal, dict.fromkeys(options)))))
