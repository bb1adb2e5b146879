"""The request bodies of the completion and tokenizer routes, and their conversion to keywords of `generate`."""

import json
from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import Field

from zoo.serving.api_error import create_parameter_error
from zoo.serving.request_body import RequestBody, drop_null_values

MAX_SAMPLES = 16
MAX_SEQUENCES = 128  # prompts × n, in one request
MAX_TOP_LOGPROBS = 20
MAX_SCHEMA_CHARACTERS = 2**16
MAX_TOOLS_CHARACTERS = 2**18
SAMPLING_PARAMETERS = ("temperature", "top_p", "top_k", "min_p", "typical_p")
KEYWORDS_BY_PARAMETER = {
    **{name: name for name in (*SAMPLING_PARAMETERS, "seed", "logit_bias", "forced_tokens")},
    **{name: name for name in ("presence_penalty", "frequency_penalty", "repetition_penalty")},
    "min_tokens": "min_new_tokens",
    "ignore_eos": "ignore_end",
    "skip_special_tokens": "skip_special",
}
DEFAULT_REASONING_EFFORT = "medium"

TokenCount = Annotated[int, Field(ge=0)]
TopLogprobCount = Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)]
Keywords = dict[str, Any]


class StreamOptions(RequestBody):
    """The `stream_options` parameter."""

    include_usage: bool | None = None
    include_obfuscation: bool | None = None


class GenerationRequest(RequestBody):
    """The parameters that every generating route accepts."""

    model: str | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    seed: int | None = None
    stop: str | list[str] = []
    temperature: float | None = None
    top_p: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    logit_bias: dict[str, float] | None = None
    # Extensions of OpenAI's API. Except for `forced_tokens`, they have vLLM's names.
    top_k: int | None = None
    min_p: float | None = None
    typical_p: float | None = None
    repetition_penalty: float | None = None
    min_tokens: TokenCount | None = None
    stop_token_ids: list[int] = []
    ignore_eos: bool | None = None
    skip_special_tokens: bool | None = None
    forced_tokens: list[int] | None = None

    def build_keywords(self, defaults: Mapping[str, Any]) -> Keywords:
        """Return the keywords of `generate`. `defaults` are those of the variant and the server.

        As in OpenAI's API, a request samples at temperature 1, unless `defaults` set a temperature or beam search.
        """
        keywords = drop_null_values({keyword: getattr(self, name) for name, keyword in KEYWORDS_BY_PARAMETER.items()})
        if self.top_k in (0, -1):
            keywords["top_k"] = None
        if "logit_bias" in keywords:
            keywords["logit_bias"] = {**(defaults.get("logit_bias") or {}), **keywords["logit_bias"]} or None
        stop_strings = [self.stop] if isinstance(self.stop, str) else self.stop
        if any(stop_strings):
            keywords["stop"] = [text for text in stop_strings if text]
        if self.stop_token_ids:
            keywords["stop_tokens"] = [*(defaults.get("stop_tokens") or ()), *self.stop_token_ids]
        sets_sampling = any(keywords.get(name) is not None for name in SAMPLING_PARAMETERS)
        if "beams" not in defaults or self.stream or sets_sampling:
            keywords.setdefault("temperature", defaults.get("temperature", 1.0))
        return keywords | {"slide": False}


class ChoicesRequest(GenerationRequest):
    """The parameters of the two routes whose response has `choices`."""

    max_tokens: TokenCount | None = None
    n: Annotated[int, Field(ge=1, le=MAX_SAMPLES)] = 1
    response_format: dict[str, Any] = {"type": "text"}
    return_token_ids: bool = False
    # Accepted only with the value at which they have no effect.
    best_of: Literal[1] = 1
    use_beam_search: Literal[False] = False
    length_penalty: Annotated[float, Field(ge=1, le=1)] = 1

    def build_keywords(self, defaults: Mapping[str, Any]) -> Keywords:
        """Add `n` and the JSON Schema of `response_format`."""
        description = self.response_format.get("json_schema")
        schema = description.get("schema") if isinstance(description, dict) else None
        format_keywords = build_format_keywords("response_format", self.response_format.get("type"), schema)
        return super().build_keywords(defaults) | format_keywords | {"n": self.n}


class CompletionRequest(ChoicesRequest):
    """The body of `POST /v1/completions`."""

    prompt: str | list[int] | list[str] | list[list[int]] = ""
    max_tokens: TokenCount = 16
    logprobs: TopLogprobCount | Literal[False] = False
    echo: bool = False
    suffix: Literal[""] = ""
    parallel_tool_calls: bool = True  # some clients send it on every route

    def list_prompts(self) -> list[Any]:
        """Return the prompts, each a string or a list of ids. Raise `APIError` if there are too many."""
        is_batch = isinstance(self.prompt, list) and self.prompt and not isinstance(self.prompt[0], int)
        prompts = list(self.prompt) if is_batch else [self.prompt]
        if len(prompts) * self.n > MAX_SEQUENCES:
            raise create_parameter_error("prompt", f"a request may ask for at most {MAX_SEQUENCES} completions.")
        return prompts

    def build_keywords(self, defaults: Mapping[str, Any]) -> Keywords:
        """Add the length limit and the log-probability options."""
        has_logprobs = self.logprobs is not False
        return super().build_keywords(defaults) | {
            "max_new_tokens": self.max_tokens,
            "logprobs": self.logprobs if has_logprobs else None,
            "score_prompt": self.echo and has_logprobs,
        }


class ConversationRequest(GenerationRequest):
    """The parameters of the two routes that render a chat template."""

    tools: list[dict[str, Any]] = []
    tool_choice: str | dict[str, Any] = "auto"
    parallel_tool_calls: bool = True
    chat_template_kwargs: dict[str, Any] = {}

    def list_messages(self) -> list[dict[str, Any]]:
        """Return the conversation in the format that `model.chat` takes."""
        raise NotImplementedError

    def get_max_tokens(self) -> int | None:
        """Return the requested limit on the output's length, if any."""
        raise NotImplementedError

    def get_reasoning_effort(self) -> str | None:
        """Return the requested reasoning effort, if any."""
        raise NotImplementedError

    def build_chat_keywords(self, defaults: Mapping[str, Any], chat_template: str) -> Keywords:
        """Return the keywords that `model.chat` has in addition to those of `generate`."""
        if len(json.dumps(self.tools)) > MAX_TOOLS_CHARACTERS:
            raise create_parameter_error("tools", f"their JSON may have at most {MAX_TOOLS_CHARACTERS:,} characters.")
        for tool in self.tools:
            if tool.get("type", "function") != "function":
                raise create_parameter_error(
                    "tools", f'only the type "function" is supported, got {tool["type"]!r:.60}.'
                )
        reasoning_kwargs = _convert_reasoning_effort(self.get_reasoning_effort(), chat_template)
        default_kwargs = defaults.get("chat_template_kwargs") or {}
        return {
            "tools": [_clean_tool(tool) for tool in self.tools],
            "tool_choice": self.tool_choice,
            "parallel_tool_calls": self.parallel_tool_calls,
            "chat_template_kwargs": {**default_kwargs, **reasoning_kwargs, **self.chat_template_kwargs},
        }


class ChatCompletionRequest(ChoicesRequest, ConversationRequest):
    """The body of `POST /v1/chat/completions`."""

    messages: list[dict[str, Any]]
    max_completion_tokens: TokenCount | None = None
    logprobs: bool = False
    top_logprobs: TopLogprobCount = 0
    reasoning_effort: str | None = None
    # Accepted only with the value at which they have no effect.
    modalities: list[Literal["text"]] = []
    verbosity: Literal["medium"] = "medium"
    functions: Annotated[list[Any], Field(max_length=0)] = []
    function_call: Literal["none", "auto"] = "none"
    echo: Literal[False] = False
    add_generation_prompt: Literal[True] = True
    continue_final_message: Literal[False] = False

    def list_messages(self) -> list[dict[str, Any]]:
        """Return `messages`, or raise `APIError` if one has a field that no template would render."""
        for message in self.messages:
            for field in ("function_call", "audio"):
                if message.get(field):
                    raise create_parameter_error("messages", f'the field "{field}" is not supported.')
        return self.messages

    def get_max_tokens(self) -> int | None:
        """Return `max_completion_tokens`, or else its predecessor `max_tokens`."""
        return self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens

    def get_reasoning_effort(self) -> str | None:
        """Return `reasoning_effort`."""
        return self.reasoning_effort

    def build_keywords(self, defaults: Mapping[str, Any]) -> Keywords:
        """Add the log-probability option."""
        return super().build_keywords(defaults) | {"logprobs": self.top_logprobs if self.logprobs else None}


class TokenizeRequest(RequestBody):
    """The body of `POST /tokenize`."""

    model: str | None = None
    prompt: str
    add_special_tokens: bool = True


class DetokenizeRequest(RequestBody):
    """The body of `POST /detokenize`."""

    model: str | None = None
    tokens: list[int]


def build_format_keywords(param: str, format_type: object, schema: object) -> Keywords:
    """Return the keywords of `generate` for the output format in the request parameter `param`."""
    if format_type == "text":
        return {}
    if format_type == "json_object":
        return {"json_schema": {"type": "object"}}
    if format_type != "json_schema" or not isinstance(schema, dict):
        raise create_parameter_error(param, "the type must be text, json_object, or json_schema with a schema.")
    if len(json.dumps(schema)) > MAX_SCHEMA_CHARACTERS:
        raise create_parameter_error(param, f"a schema may have at most {MAX_SCHEMA_CHARACTERS:,} characters.")
    return {"json_schema": schema}


def _clean_tool(tool: dict[str, Any]) -> dict[str, Any]:
    """Return the function of `tool` without null values and cache hints, which a template would render."""
    function = tool.get("function", tool)
    return drop_null_values(function, frozenset({"cache_control"})) if isinstance(function, dict) else tool


def _convert_reasoning_effort(effort: str | None, chat_template: str) -> Keywords:
    """Return the template variables for `effort`, or raise `APIError` if the template has none."""
    if effort is None:
        return {}
    if "reasoning_effort" in chat_template and effort != "none":
        return {"reasoning_effort": effort}
    if "enable_thinking" in chat_template and effort in ("none", DEFAULT_REASONING_EFFORT):
        return {"enable_thinking": effort != "none"}
    has_reasoning = any(word in chat_template.lower() for word in ("think", "reasoning"))
    if effort == DEFAULT_REASONING_EFFORT or (effort == "none" and not has_reasoning):
        return {}
    raise create_parameter_error("reasoning_effort", f"this model's chat template does not support {effort!r:.60}.")
