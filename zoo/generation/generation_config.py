"""Generation options, validated for one model."""

from collections.abc import Mapping
from typing import Any

from zoo.config.generation_options import get_part_class, parse_generation_options
from zoo.errors import ZooError
from zoo.interfaces.decoding import Drafter, Guard, Search
from zoo.model.transformer import Transformer
from zoo.registry.part_config import PartConfig, parse_part_config
lazy from zoo.generation.speculative import get_drafter_arguments


class GenerationConfig:
    """The `keywords` of `generate`, validated for `model`. Any number of requests can share one config.

    Guards and the drafter are created once, here. The sampler and the processors may hold per-sequence state, so they
    stay `PartConfig`s (or the caller's own objects) until a request creates them.

    Raises:
        ZooError: If a keyword is unknown or invalid.
    """

    def __init__(self, model: Transformer, keywords: Mapping[str, Any]) -> None:
        options = parse_generation_options(model.registry, model.variant.generation, keywords)
        self.model = model
        self.options = options
        self.sampler = options.sampler
        self.processors: list[Any] = options.processors
        self.is_search = issubclass(get_part_class(options.sampler), Search)
        self.uses_default_drafter = options.draft is None
        self.stop_strings = [options.stop] if isinstance(options.stop, str) else list(options.stop)
        self.end_tokens = self._list_end_tokens()
        special_tokens = model.tokenizer.special_tokens if options.skip_special else {}
        self.skipped_token_names = {token_id: name for name, token_id in special_tokens.items()}
        self.injected_arguments: dict[str, Any] = {
            "tokenizer": model.tokenizer,
            "vocab_size": model.variant["vocab_size"],
            "max_new_tokens": options.max_new_tokens,
            "end_tokens": self.end_tokens,
            "n": options.n,
        }
        self.guards: list[Guard] = [create_if_configured(guard, self.injected_arguments) for guard in options.guards]
        self.drafter = self._create_drafter()

    def _list_end_tokens(self) -> list[int]:
        vocab_size = self.model.variant["vocab_size"]
        for token_id in self.options.stop_tokens:
            if token_id >= vocab_size:
                raise ZooError(f"stop_tokens: id {token_id} is out of range for vocab_size={vocab_size}.")
        eos_ids = [] if self.options.ignore_end else self.model.tokenizer.end_ids
        valid_eos_ids = [token_id for token_id in eos_ids if token_id < vocab_size]
        return list(dict.fromkeys([*valid_eos_ids, *self.options.stop_tokens]))

    def _create_drafter(self) -> Drafter | None:
        drafter = self.options.draft
        if self.uses_default_drafter and not self.options.compile:
            registry = self.model.registry
            drafter = parse_part_config(registry, "drafter", registry.catalog.defaults["drafter"]["unasked"])
        if drafter is None or drafter is False:
            return None
        return create_if_configured(drafter, self.injected_arguments | get_drafter_arguments(self.model))


def create_if_configured(part: Any, injected_arguments: Mapping[str, Any]) -> Any:
    """Return a new instance if `part` is a `PartConfig`, and `part` itself if it is already an instance."""
    return part.create_part(injected_arguments) if isinstance(part, PartConfig) else part
