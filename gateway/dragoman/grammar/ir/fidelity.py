"""The result of emitting a GrammarSpec in a backend's format, and how exact that result is."""

from dataclasses import dataclass
from typing import Literal

from dragoman.contract.grammar_spec import GrammarSpec, Regex
from dragoman.grammar.ir import walk_spec

Fidelity = Literal["exact", "narrower", "wider"]
"""The emitted language equals, under-approximates or over-approximates the spec's language."""


@dataclass(frozen=True, slots=True)
class EmitResult:
    """Grammar or regex source text for a backend, with its fidelity."""

    text: str
    fidelity: Fidelity = "exact"


def compute_fidelity(spec: GrammarSpec, *, widened: bool = False) -> Fidelity:
    """Return "wider" if the emitter `widened` the language or `spec` has an inexact Regex node.

    The tree of a pattern that needs backtracking is an over-approximation in every output format.
    """
    has_inexact_regex = any(isinstance(node, Regex) and not node.exact for node in walk_spec(spec))
    return "wider" if widened or has_inexact_regex else "exact"
