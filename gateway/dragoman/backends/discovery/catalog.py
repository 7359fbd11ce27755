"""Maps model names to replicas, from the configuration and the backends' probe results."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from dragoman.backends.config import Config
from dragoman.backends.discovery.backend import Backend
from dragoman.backends.profiles.prober import ServedModel
from dragoman.backends.translation.target import Target
from dragoman.contract.errors import Unavailable, UnknownModel
from dragoman.contract.model_card import ModelCard
from dragoman.sandbox.service import ConstraintService
from dragoman.text.tokenizer import Tokenizer

log = logging.getLogger(__name__)

DEFAULT_MODEL_ALIASES = ("default", "tgi", "dummy")
"""Aliases of the first model. Some clients hard-code `tgi` or `dummy`."""


@dataclass(frozen=True, slots=True, eq=False)
class Replica:
    """One model on one backend."""

    backend: Backend
    target: Target


@dataclass
class ModelGroup:
    """The replicas that serve one model name."""

    name: str
    replicas: list[Replica] = field(default_factory=list)
    fallbacks: list[ModelGroup] = field(default_factory=list)
    backends: list[Backend] = field(default_factory=list)
    """The replicas' backends, and configured backends that have not reported the model yet."""

    @cached_property
    def card(self) -> ModelCard:
        for model in (self, *self.fallbacks):
            if model.replicas:
                return replace(model.replicas[0].target.card, name=self.name)
        raise self.make_unavailable_error()

    def make_unavailable_error(self) -> Unavailable:
        return Unavailable(f"no backend of {self.name!r} is up")


class Catalog:
    """A snapshot of the model groups. A backend that is down keeps the models it last listed."""

    def __init__(
        self,
        config: Config,
        backends: Sequence[Backend],
        tokenizers: Mapping[str, Tokenizer],
        constraints: ConstraintService,
    ) -> None:
        self._constraints = constraints
        self.models = {name: ModelGroup(name) for name in config.models}
        self._models_by_alias = dict(self.models)
        """Also contains each model under its primary name."""
        for name, settings in config.models.items():
            self._models_by_alias |= dict.fromkeys(settings.aliases, self.models[name])
            self.models[name].fallbacks = [self.models[fallback] for fallback in settings.fallbacks]
        self._are_all_names_known = True
        for (model_name, _, _), backend in zip(config.iter_backends(), backends, strict=True):
            served_models = backend.probe_result.models if backend.probe_result else []
            if model_name is None:
                self._are_all_names_known &= backend.probe_result is not None
                for served in served_models:
                    self._add_replica(served.card.name, backend, served, tokenizers)
            elif selected := _select_model(served_models, backend.settings.model, model_name):
                self._add_replica(model_name, backend, selected, tokenizers)
            else:
                self.models[model_name].backends.append(backend)
        for name, model in self.models.items():  # Ollama's default tag is optional.
            self._models_by_alias.setdefault(name.removesuffix(":latest"), model)
            self._models_by_alias.setdefault(f"{name}:latest", model)
        if first_model := next(iter(self.models.values()), None):
            for alias in DEFAULT_MODEL_ALIASES:
                self._models_by_alias.setdefault(alias, first_model)

    def __getitem__(self, name: str) -> ModelGroup:
        if model := self._models_by_alias.get(name):
            return model
        if not self._are_all_names_known or name in DEFAULT_MODEL_ALIASES:
            raise Unavailable(f"no backend that is up serves {name[:100]!r}")
        model_names = ", ".join(list(self.models)[:10])
        message = f"is {name[:100]!r}, and the available models are: {model_names}"
        raise UnknownModel(message, field="model")

    def _add_replica(
        self, name: str, backend: Backend, served: ServedModel, tokenizers: Mapping[str, Tokenizer]
    ) -> None:
        """Add `served` to the group `name`, with the configuration overriding the probe result."""
        if name not in self._models_by_alias:
            self._models_by_alias[name] = self.models[name] = ModelGroup(name)
        model, settings = self._models_by_alias[name], backend.settings
        card, profile, tokenizer = served.card, served.profile, tokenizers.get(name)
        if settings.context_tokens:
            card = replace(card, context_tokens=settings.context_tokens)
        if settings.tools is False:
            profile = profile.with_chat_overrides(tool_support="none")
        elif settings.tools and profile.chat and profile.chat.tool_support == "none":
            profile = profile.with_chat_overrides(tool_support="auto")
        if tokenizer:
            added_ids = tokenizer.encode("", add_special_tokens=True)
            bos_tokens = (tokenizer.decode(added_ids[:1]),) if added_ids else ()
            profile = replace(profile, bos_tokens=bos_tokens)
        assert backend.probe_result
        label = f"{backend.name} ({backend.probe_result.profile_name})"
        worker_ids = backend.probe_result.worker_ids
        target = Target(
            label, card, profile, tokenizer, backend.post_json, worker_ids, self._constraints
        )
        model.replicas.append(Replica(backend, target))
        model.backends.append(backend)


def _select_model(
    served_models: Sequence[ServedModel], configured_name: str | None, group_name: str
) -> ServedModel | None:
    """Return the model that a replica of `group_name` uses, or None if it cannot be determined.

    `configured_name` is used even if it is not listed, because some servers accept unlisted names.
    """
    name = configured_name or group_name
    for served in served_models:
        if served.card.name in (name, f"{name}:latest"):
            return served
    model_count = len(served_models)
    if configured_name and served_models:
        card = served_models[0].card if model_count == 1 else ModelCard(name=configured_name)
        return ServedModel(replace(card, name=configured_name), served_models[0].profile)
    if model_count > 1:
        log.error("a replica of %r lists %d other models: set its `model`", group_name, model_count)
    return served_models[0] if model_count == 1 else None
