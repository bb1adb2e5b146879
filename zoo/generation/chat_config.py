"""Validated chat options, which convert a list of messages to a `Request`."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any, TypedDict

from zoo.config.generation_keywords import CommonGenerationOptions, GenerationOptions
from zoo.config.generation_options import get_part_class, get_processor_order
from zoo.errors import ZooError, add_error_context
from zoo.generation.chat_messages import Message, validate_tools
from zoo.generation.chat_template import encode_chat
from zoo.generation.generation_config import GenerationConfig
from zoo.generation.reasoning_limit import ReasoningLimit
from zoo.generation.request import ChatContext, Request
from zoo.generation.text import GuardChain, GuardResult
from zoo.generation.tool_calling import ToolChoice, find_tool_parser, select_tools
from zoo.interfaces.constraint import Constraint
from zoo.interfaces.tool_parser import GrammarOptions, ToolParser
from zoo.model.transformer import Transformer
from zoo.registry.part_config import PartConfig, parse_part_config

DEFAULT_MAX_NEW_TOKENS = 512
PROMPT_SUFFIX_TOKENS = 32  # enough for the generation prompt's reasoning delimiters, also with one token per byte
STRUCTURAL_KEYS = ("role", "type", "id", "tool_call_id")  # the keys of a message that guards do not see


class ToolOptions(TypedDict, total=False):
    """The keywords that a chat takes in addition to those of `generate`."""

    tools: Sequence[Mapping[str, Any]] | None
    tool_choice: ToolChoice | None
    parallel_tool_calls: bool | None
    chat_template_kwargs: Mapping[str, Any] | None
    tool_parser: object


class CommonChatOptions(CommonGenerationOptions, ToolOptions, total=False):
    """The keywords of `chat` other than `n`, which determines its return type."""


class ChatOptions(GenerationOptions, ToolOptions, total=False):
    """The keywords of `chat`. The Chat page describes those that `generate` does not have."""


class ChatConfig:
    """The `keywords` of `chat`, validated for `model`. It holds no history.

    Raises:
        ZooError: If the model has no chat template, or a keyword is invalid or not supported by the template.
    """

    def __init__(self, model: Transformer, keywords: Mapping[str, Any]) -> None:
        chat_template = model.tokenizer.chat_template
        if chat_template is None:
            raise ZooError(f"{model.variant.name} has no chat template. It continues text: use `generate`.")
        self.model = model
        options = {name: keywords[name] for name in ToolOptions.__optional_keys__ if keywords.get(name) is not None}
        generation_keywords = {name: keywords[name] for name in keywords if name not in ToolOptions.__optional_keys__}
        if {"max_new_tokens", "max_total_tokens"}.isdisjoint([*model.variant.generation, *generation_keywords]):
            generation_keywords["max_new_tokens"] = DEFAULT_MAX_NEW_TOKENS
        self.generation = GenerationConfig(model, generation_keywords)

        self._template_kwargs = options.get("chat_template_kwargs", {})
        if not isinstance(self._template_kwargs, Mapping):
            raise ZooError(f"chat_template_kwargs: must be a table, got {self._template_kwargs!r:.60}.")
        definitions = validate_tools(options.get("tools")) or []
        self._selection = select_tools(
            definitions, options.get("tool_choice", "auto"), options.get("parallel_tool_calls", True)
        )
        self._tool_definitions = definitions if self._selection.tools else []
        self._parser_config = self._select_parser(options.get("tool_parser"), chat_template)

        processors = self.generation.processors
        self._constraints = [part for part in processors if issubclass(get_part_class(part), Constraint)]
        self._content_schema = _get_json_schema(self._constraints)
        if self._selection.tools and self._constraints and self._content_schema is None:
            raise ZooError("tools: cannot be combined with a constraint other than json_schema.")

    def encode_messages(self, messages: Sequence[Message]) -> list[int]:
        """Return the token ids of the prompt for the answer to `messages`."""
        return encode_chat(
            self.model.tokenizer,
            messages,
            tools=self._tool_definitions,
            template_kwargs=self._template_kwargs,
            prepare_messages=self._parser_config.cls.prepare_messages if self._parser_config else None,
        )

    def apply_guards(self, messages: list[Message]) -> tuple[list[Message], GuardResult | None]:
        """Return `messages` with the guards applied to each of their strings, and the guards' strictest result."""
        results: set[GuardResult] = set()

        def filter_value(value: Any) -> Any:
            if isinstance(value, dict):
                return {key: filter_value(member) for key, member in value.items()}
            if isinstance(value, list):
                return [filter_value(member) for member in value]
            if not isinstance(value, str):
                return value
            guards = GuardChain(self.generation.guards)
            text = guards.filter_text(value, last=True)
            if guards.guard_result:
                results.add(guards.guard_result)
            return text

        if not self.generation.guards:
            return messages, None
        filtered_messages = [
            {key: value if key in STRUCTURAL_KEYS else filter_value(value) for key, value in message.items()}
            for message in messages
        ]
        return filtered_messages, "blocked" if "blocked" in results else next(iter(results), None)

    def create_request(self, prompt_ids: list[int], guard_result: GuardResult | None) -> Request:
        """Return the request for `prompt_ids`, the result of `encode_messages`."""
        config = self.generation
        parser = None
        # A regex or a list of choices describes the whole response, which then has no reasoning to parse.
        if self._parser_config is not None and (not self._constraints or self._content_schema is not None):
            prompt_suffix = self.model.tokenizer.decode(prompt_ids[-PROMPT_SUFFIX_TOKENS:])
            parser = self._parser_config.create_part({"tools": self._selection.tools, "prompt_suffix": prompt_suffix})
            if self._selection.needs_grammar or self._content_schema is not None:
                config = self._add_response_grammar(parser)
        return Request(
            config, prompt_ids, chat=ChatContext(guard_result, parser, self._selection.allows_parallel_calls)
        )

    def _select_parser(self, requested_parser: Any, chat_template: str) -> PartConfig | None:
        registry = self.model.registry
        parser = None
        if requested_parser is None:
            parser = find_tool_parser(registry, chat_template)
        elif requested_parser is not False:
            with add_error_context("tool_parser"):
                parser = parse_part_config(registry, "tool_parser", requested_parser)
        if self._selection.tools and "tools" not in chat_template:
            raise ZooError(f"tools: the chat template of {self.model.variant.name} does not support tools.")
        if self._selection.tools and (parser is None or not parser.cls.supports_tools):
            raise ZooError(
                f"tools: the call syntax of {self.model.variant.name} is unknown. "
                f"Set tool_parser to one of: {', '.join(registry.list_names('tool_parser'))}."
            )
        return parser

    def _add_response_grammar(self, parser: ToolParser) -> GenerationConfig:
        """Return a copy of the generation config that is constrained by the parser's grammar of a whole response."""
        registry = self.model.registry
        selection = self._selection
        options = GrammarOptions(selection.requires_call, selection.allows_parallel_calls, self._content_schema)
        markers = parser.list_markers()
        special_tokens = [name for name in self.model.tokenizer.special_tokens if any(name in text for text in markers)]
        grammar = {"type": "grammar", "grammar": parser.build_grammar(options), "special_tokens": special_tokens}

        processors = [part for part in self.generation.processors if part not in self._constraints]
        processors.append(parse_part_config(registry, "processor", grammar))
        if parser.reasoning_start and (selection.requires_call or self._content_schema is not None):
            start_marker = "" if parser.starts_in_reasoning else parser.reasoning_start
            limit = {"type": ReasoningLimit, "start_marker": start_marker, "end_marker": parser.reasoning_end}
            processors.append(parse_part_config(registry, "processor", limit))
        config = copy.copy(self.generation)
        config.processors = sorted(processors, key=get_processor_order)
        return config


def _get_json_schema(constraints: list[Any]) -> dict[str, Any] | None:
    """Return the JSON Schema, if that is the only constraint."""
    if len(constraints) == 1 and isinstance(constraints[0], PartConfig):
        return constraints[0].options.get("json_schema")
    return None
