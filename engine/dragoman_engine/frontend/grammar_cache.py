"""Compiles the grammars of requests in worker processes, and caches their matchers."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from dragoman.contract.errors import InvalidConstraint
from dragoman.grammar.runtime.matcher import INLINE_PARSER_LIMITS, Matcher
from dragoman.sandbox.scheduler import TASK_OWNER
from dragoman.sandbox.service import ConstraintService
from dragoman.text.tokenizer import Tokenizer
from dragoman_engine.core.request import CompiledGrammar, EngineRequest
from dragoman_engine.frontend.worker_tasks import GrammarKey, compile_grammar

_MATCHER_OVERHEAD_BYTES = 256 << 10
_BYTES_PER_LARK_CHARACTER = 64


class GrammarCache:
    """Provides each request's CompiledGrammar. Use it from one event loop."""

    def __init__(self, service: ConstraintService, tokenizer: Tokenizer) -> None:
        self._service = service
        self._tokenizer = tokenizer

    @asynccontextmanager
    async def attach_grammar(self, request: EngineRequest) -> AsyncIterator[None]:
        """Set `request.grammar`. On exit, count the automata that the request added to it."""
        generation, output_format = request.generation, request.prompt.output_format
        if not output_format.is_constrained(generation):
            yield
            return
        key = GrammarKey.from_generation(generation, output_format)
        with TASK_OWNER.set(request.task_owner):
            grammar = await self._service.get_cached(key, lambda: self._compile_entry(key))
        request.grammar = grammar
        try:
            yield
        finally:
            size_bytes = None if grammar.is_exhausted else grammar.size_bytes
            self._service.resize_entry(key, grammar, size_bytes)

    async def _compile_entry(self, key: GrammarKey) -> tuple[CompiledGrammar, int]:
        tokenizer = self._tokenizer
        try:
            source, schema_keys, llguidance_seconds = await self._service.run_task(
                compile_grammar, key, tokenizer.special_tokens
            )
        except InvalidConstraint as error:
            error.field = error.field or "grammar"
            raise
        matcher = await asyncio.to_thread(
            Matcher, source, tokenizer.llguidance_tokenizer, INLINE_PARSER_LIMITS
        )
        size_bytes = (
            _MATCHER_OVERHEAD_BYTES
            + _BYTES_PER_LARK_CHARACTER * len(source.lark)
            + source.guards.size_bytes
            + key.size_bytes
        )
        grammar = CompiledGrammar(matcher, schema_keys, size_bytes)
        grammar.count_work(llguidance_seconds)
        return grammar, grammar.size_bytes
