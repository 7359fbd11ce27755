"""The request model and renderer of `/v1/completions`."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Annotated

from dragoman.contract.errors import InvalidRequest
from dragoman.contract.events import Delta, Token
from dragoman.contract.generation import NonNegativeInt, TopLogprobCount
from dragoman.contract.prompt import Prompt
from dragoman.dialects.base import JsonObject
from dragoman.dialects.field_policies import MapsTo, Rejected
from dragoman.dialects.openai.common_fields import OpenAIRequest, OpenAISettings
from dragoman.dialects.openai.rendering import ChoicesRenderer, get_logprob, render_finish_fields
from dragoman.dialects.request_builder import RequestBuilder
from dragoman.dialects.response_state import ChoiceState, ResponseState
from dragoman.dialects.sampling_fields import ChoiceCount, PromptValue, build_text_prompts


class CompletionRequest(OpenAIRequest):
    """The body of `/v1/completions`."""

    defaults = OpenAISettings(max_tokens=16)

    prompt: Annotated[PromptValue | None, MapsTo("prompt", build_text_prompts)] = None
    max_tokens: NonNegativeInt | None = None
    logprobs: TopLogprobCount | None = None
    echo: bool | None = None
    best_of: ChoiceCount | None = None
    suffix: Annotated[str | None, Rejected("use the model's fill-in-the-middle tokens")] = None

    def apply_cross_field_rules(self, builder: RequestBuilder[OpenAISettings]) -> None:
        super().apply_cross_field_rules(builder)
        settings = builder.settings
        if settings.best_of is None or settings.best_of == settings.choices:
            settings.best_of = None
        elif settings.best_of < settings.choices:
            message = f"must be at least `n` ({settings.choices}), got {settings.best_of}"
            raise InvalidRequest(message, field="best_of")
        elif self.stream:
            message = "cannot be streamed: choices are ranked after all of them finish"
            raise InvalidRequest(message, field="best_of")
        else:
            builder.wire_names.setdefault("logprobs", "best_of")

        if settings.echo:
            if settings.logprobs is not None and self.prompt_logprobs is None:
                builder.set_value("prompt_logprobs", settings.logprobs, "echo")
            # To echo token ids, the backend must report their text.
            if settings.token_data or any(map(_has_token_ids, settings.prompt)):
                builder.set_value("report_prompt", True, "echo")


def _has_token_ids(prompt: Prompt) -> bool:
    return prompt.kind == "text" and any(isinstance(part, int) for part in prompt.parts)


class CompletionRenderer(ChoicesRenderer):
    """Renders a text completion or its chunks."""

    id_prefix = "cmpl-"
    response_object = chunk_object = "text_completion"

    def __init__(self, settings: OpenAISettings, response: ResponseState) -> None:
        super().__init__(settings, response)
        self._text_offsets: dict[int, int] = {}
        """The character offset of the next token, by choice index."""

    def render_choices(self) -> list[JsonObject]:
        choices = self.response.choices
        if self.settings.best_of:
            groups = self.response.rank_choices()
            choices = [choice for group in groups for choice in group[: self.settings.choices]]
        return [self._render_finished_choice(index, choice) for index, choice in enumerate(choices)]

    def _render_finished_choice(self, index: int, choice: ChoiceState) -> JsonObject:
        echo_text, echo_tokens = self._get_echo(choice)
        # The EOS token is included, because evaluation harnesses index logprobs from the end.
        tokens = [*echo_tokens, *choice.tokens]
        body = self._render_choice(index, echo_text + choice.text, tokens, choice.reasoning)
        body |= self.render_prompt_details(choice) | render_finish_fields(choice)
        return self.add_token_ids(body, choice.tokens)

    def render_prologue(self) -> bytes:
        frames = super().render_prologue()
        for index, choice in enumerate(self.response.choices):
            if (details := self.render_prompt_details(choice)) or self.settings.echo:
                body = self._render_choice(index, *self._get_echo(choice))
                frames += self.encode_chunk(body | details)
        return frames

    def render_chunk_choice(self, delta: Delta) -> JsonObject:
        body = self._render_choice(delta.choice_index, delta.text, delta.tokens, delta.reasoning)
        return self.add_token_ids(body, delta.tokens)

    def _get_echo(self, choice: ChoiceState) -> tuple[str, Sequence[Token]]:
        if self.settings.echo:
            return choice.prompt, choice.start_event.tokens
        return "", ()

    def _render_choice(
        self, index: int, text: str, tokens: Sequence[Token] = (), reasoning: str = ""
    ) -> JsonObject:
        body = {"index": index, "text": text, "logprobs": None, "finish_reason": None}
        if self.settings.logprobs is not None:
            body["logprobs"] = self._render_logprobs(index, tokens)
        return body | {"reasoning": reasoning} if reasoning else body

    def _render_logprobs(self, index: int, tokens: Sequence[Token]) -> JsonObject:
        lengths = (token.character_count for token in tokens)
        offsets = list(accumulate(lengths, initial=self._text_offsets.get(index, 0)))
        self._text_offsets[index] = offsets.pop()
        return {
            "tokens": [self.format_token(token) for token in tokens],
            "token_logprobs": [token.logprob for token in tokens],
            "top_logprobs": [self._render_top_logprobs(token) for token in tokens],
            "text_offset": offsets,
            "forced": [token.forced for token in tokens],
        }

    def _render_top_logprobs(self, token: Token) -> dict[str, float] | None:
        """Map the text of `token` and of its top candidates to their logprobs, highest first.

        If two tokens have the same text, the key of the second is `token_id:ID`.
        """
        if token.logprob is None:
            return None
        logprobs = {self.format_token(token): token.logprob}
        for candidate in token.top_logprobs:
            if (candidate.id, candidate.text) != (token.id, token.text):
                text = self.format_token(candidate)
                key = f"token_id:{candidate.id}" if text in logprobs else text
                logprobs[key] = get_logprob(candidate)
        return dict(sorted(logprobs.items(), key=lambda entry: -entry[1]))
