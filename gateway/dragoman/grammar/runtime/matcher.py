"""Constrained decoding of one sequence: token masks, forced tokens and forced completion.

llguidance computes the masks. Guards validate a token after it is sampled, and add no cost to a
spec that has none.
"""

import re
import threading
import time
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from copy import copy
from typing import NamedTuple, Self

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from dragoman.contract.errors import InvalidConstraint, ResourceLimitExceeded
from dragoman.contract.grammar_spec import GrammarSpec, JsonSchemaNode
from dragoman.grammar.emitters.lark import to_lark
from dragoman.grammar.ir import walk_spec
from dragoman.grammar.ir.budget import BudgetExceeded
from dragoman.grammar.ir.supervisor import OffloadRequired, check_limits
from dragoman.grammar.json_schema.compiler import lower_schema, schema_to_lark
from dragoman.grammar.regex.limits import check_shortest_match_lengths
from dragoman.grammar.runtime.guard_state import GuardState
from dragoman.grammar.runtime.guards import Guards
from dragoman.grammar.runtime.prefix_cursor import PrefixCursor


def _make_limits(
    step_items: int = 5_000_000, step_fuel: int = 2_000_000, lexer_states: int = 250_000
) -> LLParserLimits:
    return LLParserLimits(
        max_items_in_row=20_000,
        initial_lexer_fuel=10_000_000,
        step_lexer_fuel=step_fuel,
        step_max_items=step_items,
        max_lexer_states=lexer_states,
        verbose_errors=False,
    )


BYTE_TOKENIZER = LLTokenizer("byte")
"""One token per byte, whose id is the byte's value. It allows matching text without a model."""
PARSER_LIMITS = _make_limits()
INLINE_PARSER_LIMITS = _make_limits(step_items=40_000, step_fuel=400_000, lexer_states=50_000)
"""Under these limits, one call of llguidance takes at most about 100 ms."""
_FORCING_PARSER_LIMITS = _make_limits(step_items=120_000)
"""For a grammar whose forced text is ambiguous. Parsing that text is one call, whose time is
quadratic in its Earley items."""
MAX_TOKEN_PARSE_SECONDS = 0.1
"""The limit for an offloaded matcher to consume one token, during which it holds the GIL."""
MAX_RULES = 60_000
_MAX_RULES_ON_DEFAULT_STACK = 200
_LARGE_STACK_BYTES = 512 << 20
_NO_FORCING_DIRECTIVE = '%llguidance {"no_forcing": true}'
_LIMIT_ERROR_PATTERN = re.compile(r"too (many|complex|big|large)|fuel|max is", re.IGNORECASE)
_SPECIAL_TOKEN_PATTERN = re.compile(r'("(?:[^"\\]|\\.)*"|/(?:[^/\\]|\\.)*/)|<\[\d+\]>')
"""Matches a token id in Lark, or captures a string or a regex, which may contain that syntax."""
_stack_size_lock = threading.Lock()


class InlineLimitExceeded(OffloadRequired):
    """llguidance failed under `INLINE_PARSER_LIMITS`. Copies share a lexer, and may fail too."""


class MatcherSource(NamedTuple):
    """A compiled spec. It can be pickled, and needs only llguidance to become a Matcher."""

    lark: str
    guards: Guards
    marker_ids: Mapping[str, int]

    @classmethod
    def from_spec(
        cls, spec: GrammarSpec, special_tokens: Mapping[str, int], *, exact: bool
    ) -> Self:
        guards = Guards(spec)
        marker_ids = {text: special_tokens[text] for text in guards.markers & special_tokens.keys()}
        lark = _emit_lark(spec, special_tokens, exact=exact)
        if not lark.startswith(_NO_FORCING_DIRECTIVE) and _may_force_long_text(spec):
            lark = f"{_NO_FORCING_DIRECTIVE}\n{lark}"
        return cls(lark, guards, marker_ids)


class Matcher:
    """Tracks which tokens may come next in one sequence.

    Methods raise InvalidConstraint if llguidance fails, because its error state would otherwise
    look like a normal stop.
    """

    def __init__(
        self, source: MatcherSource, tokenizer: LLTokenizer, limits: LLParserLimits = PARSER_LIMITS
    ) -> None:
        """With `INLINE_PARSER_LIMITS`, errors are raised later, as InlineLimitExceeded."""
        lark, guards, marker_ids = self._source = source
        self._is_inline, self._is_offloaded = limits is INLINE_PARSER_LIMITS, False
        self._ll_matcher = _create_ll_matcher(lark, tokenizer, limits)
        if not self._is_inline:
            self._raise_if_error()
        self._is_forcing_enabled = not lark.startswith(_NO_FORCING_DIRECTIVE)
        self._guards = guards
        self._tokenizer = tokenizer
        self._marker_ids = marker_ids
        self._has_guards = guards.checks_every_token or guards.checks_duplicate_keys
        self._token_ids: list[int] = []
        self._guard_state = GuardState(guards)
        self._token_offsets: list[int] = []
        """The offset of each token in `_guard_state.text`. Without guards, both are updated only
        by `compute_completion_tokens`."""
        self._token_count_at_last_mask = 0
        self._rolled_back_ids: list[int] = []
        """The tokens between the current position and that of the last mask, in reverse order."""

    @classmethod
    def from_spec(
        cls, spec: GrammarSpec, tokenizer: LLTokenizer, special_tokens: Mapping[str, int]
    ) -> Self:
        exact = tokenizer is BYTE_TOKENIZER
        return cls(MatcherSource.from_spec(spec, special_tokens, exact=exact), tokenizer)

    def create_offloaded(self) -> Self:
        """Return a matcher in the initial state, with higher limits and no shared caches.

        This matcher is unusable afterward.
        """
        source = self._source._replace(guards=copy(self._guards))
        # llguidance reports an error in forced text only when a token is consumed.
        self._ll_matcher.try_consume_tokens(self._ll_matcher.compute_ff_tokens()[:1])
        has_forcing_error = "ff_tokens" in self._ll_matcher.get_error()
        limits = _FORCING_PARSER_LIMITS if has_forcing_error else PARSER_LIMITS
        matcher = type(self)(source, self._tokenizer, limits)
        matcher._is_offloaded = True
        return matcher

    def replay_tokens(self, token_ids: Iterable[int]) -> None:
        """Advance by tokens that another matcher accepted, without applying the guards again."""
        for token_id in token_ids:
            check_limits()
            self._ll_matcher.consume_token(token_id)
            self._raise_if_error()
            self._token_ids.append(token_id)
        self._update_guard_text()

    def copy(self) -> Self:
        clone = copy(self)
        clone._ll_matcher = self._ll_matcher.deep_copy()
        clone._guard_state = self._guard_state.copy()
        clone._token_ids = self._token_ids[:]
        clone._token_offsets = self._token_offsets[:]
        clone._rolled_back_ids = self._rolled_back_ids[:]
        return clone

    def fill_mask(self, address: int, size_bytes: int) -> None:
        """Write the bitmask of allowed tokens to `address`. Guards may still reject them."""
        check_limits()
        self._ll_matcher.unsafe_compute_mask_ptr(address, size_bytes)
        self._token_count_at_last_mask, self._rolled_back_ids = len(self._token_ids), []
        self._raise_if_error()

    def consume_token(self, token_id: int) -> bool:
        """Advance by `token_id`, or return False and keep the state. Do not pass an EOS token."""
        check_limits()
        if self._rolled_back_ids and self._rolled_back_ids[-1] != token_id:
            # llguidance caches its last mask across a rollback, and would reuse it on a different
            # path. Computing a mask here replaces the cached one.
            self._cache_mask()
        if not (0 <= token_id < self._tokenizer.vocab_size and self._try_parse_token(token_id)):
            self._raise_if_error()
            return False
        if self._has_guards and not self._try_advance_guards(token_id):
            self._ll_matcher.rollback(1)
            return False
        self._token_ids.append(token_id)
        if self._rolled_back_ids:
            self._rolled_back_ids.pop()
        return True

    def raise_if_exhausted(self) -> None:
        """Raise if the lexer has reached a limit. Call it before acting on a rejected token.

        Copies share the lexer. After one of them exhausts it, llguidance rejects valid tokens of
        the others, and reports the error only with their next mask.
        """
        self._cache_mask()
        self._raise_if_error()

    def rollback(self, token_count: int) -> None:
        """Undo the last `token_count` tokens."""
        if not token_count:
            return
        self._ll_matcher.rollback(token_count)
        self._raise_if_error()
        new_length = len(self._token_ids) - token_count
        self._rolled_back_ids += reversed(
            self._token_ids[new_length : self._token_count_at_last_mask]
        )
        del self._token_ids[new_length:]
        if new_length < len(self._token_offsets):
            self._guard_state.truncate_text(self._token_offsets[new_length])
            del self._token_offsets[new_length:]

    def compute_forced_tokens(self) -> list[int]:
        """Return the fast-forward tokens: those that the grammar determines without sampling."""
        check_limits()
        if self._is_offloaded:
            self._cache_mask()  # This parses the forced bytes too, and releases the GIL meanwhile.
        token_ids = self._ll_matcher.compute_ff_tokens()
        self._raise_if_error()
        return token_ids

    def compute_forced_bytes(self) -> bytes:
        """Return all bytes that must come next, even if they end inside a token."""
        # `compute_ff_bytes` ignores `no_forcing`, and fails if the bytes contain a special token.
        return self._ll_matcher.compute_ff_bytes() if self._is_forcing_enabled else b""

    def get_prefix_cursor(self) -> PrefixCursor | None:
        """Return a cursor if the output is inside a pattern with backreferences."""
        if not self._guards.checks_every_token:
            return None
        return PrefixCursor.from_state(self._guard_state.recognizer_state, self._guard_state.text)

    def decode_last_tokens(self, token_count: int) -> bytes:
        return self._tokenizer.decode_bytes(self._token_ids[-token_count:])

    @property
    def is_accepting(self) -> bool:
        """Whether the output may end here."""
        state = self._guard_state.recognizer_state if self._guards.checks_every_token else None
        return self._ll_matcher.is_accepting() and (state is None or state.is_accepting)

    @property
    def is_terminated(self) -> bool:
        """Whether the output is valid and no token can follow. False at a dead end."""
        return self._ll_matcher.is_stopped() and self.is_accepting

    def compute_completion_tokens(self) -> list[int] | None:
        """Return the tokens of a short suffix that makes the output valid, or None if not found."""
        if self.is_accepting:
            return []
        self._update_guard_text()
        try:
            completion = self._guard_state.find_completion()
        except BudgetExceeded:
            return None
        token_ids = self._tokenize_with_markers(completion or b"")
        is_valid = token_ids and self._ll_matcher.validate_tokens(token_ids) == len(token_ids)
        if token_ids and not is_valid:
            self.raise_if_exhausted()
        self._raise_if_error()
        return token_ids if is_valid else None

    def _try_parse_token(self, token_id: int) -> bool:
        start_time = time.thread_time() if self._is_offloaded else None
        is_valid = bool(self._ll_matcher.try_consume_tokens([token_id]))
        if start_time is not None and time.thread_time() - start_time > MAX_TOKEN_PARSE_SECONDS:
            message = f"exceeds the time limit of {MAX_TOKEN_PARSE_SECONDS} s to parse one token"
            raise ResourceLimitExceeded(f"{message}: it is too ambiguous", field="grammar")
        return is_valid

    def _cache_mask(self) -> None:
        self._ll_matcher.compute_bitmask()
        self._token_count_at_last_mask, self._rolled_back_ids = len(self._token_ids), []

    def _update_guard_text(self) -> None:
        for token_id in self._token_ids[len(self._token_offsets) :]:
            self._token_offsets.append(len(self._guard_state.text))
            self._guard_state.text += self._tokenizer.decode_bytes([token_id])

    def _try_advance_guards(self, token_id: int) -> bool:
        offset = len(self._guard_state.text)
        try:
            is_accepted = self._guard_state.try_append(self._tokenizer.decode_bytes([token_id]))
        except BudgetExceeded as error:
            message = "exceeds the recognizer's limit on ambiguity"
            raise ResourceLimitExceeded(message, field="grammar") from error
        if is_accepted:
            self._token_offsets.append(offset)
        return is_accepted

    def _tokenize_with_markers(self, text: bytes) -> list[int]:
        """Tokenize `text`, encoding each marker as its special token."""
        marker_ids = {marker.encode(): token_id for marker, token_id in self._marker_ids.items()}
        segments = [text]
        if marker_ids:
            segments = re.split(b"(%s)" % b"|".join(map(re.escape, marker_ids)), text)
        token_ids = []
        for segment in segments:
            if segment in marker_ids:
                token_ids.append(marker_ids[segment])
            else:
                token_ids += self._tokenizer.tokenize_bytes(segment)
        return token_ids

    def _raise_if_error(self) -> None:
        if self._ll_matcher.is_error():
            raise InlineLimitExceeded if self._is_inline else _make_error(self._ll_matcher)


def check_lark(lark: str) -> None:
    """Raise InvalidConstraint if llguidance cannot compile `lark`. This needs no vocabulary."""
    lark = _SPECIAL_TOKEN_PATTERN.sub(lambda match: match[1] or "<[0]>", lark)
    if (ll_matcher := _create_ll_matcher(lark, BYTE_TOKENIZER, PARSER_LIMITS)).is_error():
        raise _make_error(ll_matcher)


def _make_error(ll_matcher: LLMatcher) -> InvalidConstraint:
    message = ll_matcher.get_error().partition("\n")[0][:300]
    if _LIMIT_ERROR_PATTERN.search(message):
        return ResourceLimitExceeded(f"exceeds a limit of llguidance: {message}", field="grammar")
    return InvalidConstraint(f"cannot be enforced: {message}", field="grammar")


def _may_force_long_text(spec: GrammarSpec) -> bool:
    """Return whether a schema requires a long text, which llguidance would force in one call."""
    schemas = [lower_schema(node) for node in walk_spec(spec) if isinstance(node, JsonSchemaNode)]
    try:
        for schema in schemas:
            check_shortest_match_lengths(schema.spec)
    except InvalidConstraint:
        return True
    return False


def _emit_lark(spec: GrammarSpec, special_tokens: Mapping[str, int], *, exact: bool) -> str:
    """Return `spec` in llguidance's Lark syntax.

    A spec that is one JSON Schema bypasses the general emitter and its conflict analysis, unless
    its grammar contains the text of a special token.
    """
    if isinstance(spec.start, JsonSchemaNode):
        lark = schema_to_lark(spec.start, "start")
        if not any(map(lark.__contains__, special_tokens)):
            return lark
    return to_lark(spec, special_tokens, exact=exact).text


def _create_ll_matcher(lark: str, tokenizer: LLTokenizer, limits: LLParserLimits) -> LLMatcher:
    """Compile `lark` with llguidance.

    llguidance recurses along chains of rules, so a long grammar is compiled on a thread with a
    large stack.
    """

    def compile_grammar() -> LLMatcher:
        ll_matcher = LLMatcher(tokenizer, lark, log_level=0, limits=limits)
        ll_matcher.compute_bitmask()  # Some errors are reported only by the first mask.
        return ll_matcher

    if (rule_count := lark.count("\n")) <= _MAX_RULES_ON_DEFAULT_STACK:
        return compile_grammar()
    if rule_count > MAX_RULES:
        raise InvalidConstraint(
            f"may compile to at most {MAX_RULES} rules, got {rule_count}", field="grammar"
        )
    with ThreadPoolExecutor(1, "llguidance") as executor:
        with _stack_size_lock:  # `threading.stack_size` is a process-wide setting.
            previous_stack_size = threading.stack_size(_LARGE_STACK_BYTES)
            try:
                future = executor.submit(compile_grammar)
            finally:
                threading.stack_size(previous_stack_size)
        return future.result()
