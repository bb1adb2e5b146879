"""The contract checks of tool parsers."""

from collections.abc import Iterable

from zoo.generation.response_parser import ResponseParser
from zoo.interfaces.tool_parser import GrammarOptions, Tool, ToolCall, ToolParser
from zoo.registry.part_config import parse_part_config
from zoo.testing.assertions import assert_true
from zoo.testing.part_under_test import PartUnderTest

PARAMETERS = {
    "type": "object",
    "properties": {"city": {"type": "string"}, "days": {"type": "integer"}},
    "required": ["city", "days"],
    "additionalProperties": False,
}
TOOL = Tool("get_forecast", PARAMETERS)
VALID_CALL = ToolCall(TOOL.name, {"city": 'São "Paulo",\n{1}', "days": 3})
INVALID_CALL = ToolCall(TOOL.name, {"city": "Oslo"})
PLAIN_TEXT = "It is < 20 degrees [at most]."


def returns_plain_text_as_content(part: PartUnderTest) -> None:
    """A response without any delimiter is content."""
    content, calls = _parse_chunks(_create_parser(part), PLAIN_TEXT)
    assert_true(
        content == PLAIN_TEXT and not calls, f"The text {PLAIN_TEXT!r} gave the content {content!r} and calls {calls}."
    )


def parses_a_formatted_call_at_any_split(part: PartUnderTest) -> None:
    """`parse_response` inverts `format_calls`, wherever the stream splits the text."""
    parser = _create_parser(part)
    if not parser.supports_tools:
        return
    text = parser.format_calls([VALID_CALL])
    for index in range(len(text)):
        content, calls = _parse_chunks(parser, [text[:index], text[index:]])
        assert_true(
            calls == [VALID_CALL] and not content,
            f"The text {text!r}, split at {index}, gave the content {content!r} and calls {calls}.",
        )


def constrains_a_call_to_its_schema(part: PartUnderTest) -> None:
    """The grammar of a required call accepts a formatted call only if its arguments are valid."""
    parser = _create_parser(part)
    if not parser.supports_tools:
        return
    table = {"type": "grammar", "grammar": parser.build_grammar(GrammarOptions(requires_call=True))}
    injected_arguments = {"tokenizer": part.build_host_model().tokenizer, "prompt_length": 0, "end_tokens": [0]}
    constraint = parse_part_config(part.registry, "processor", table).create_part(injected_arguments)
    valid_text = parser.format_calls([VALID_CALL])
    invalid_text = parser.format_calls([INVALID_CALL])
    assert_true(constraint.accepts_text(valid_text), f"Its grammar rejects the valid call {valid_text!r}.")
    assert_true(not constraint.accepts_text(invalid_text), f"Its grammar accepts the invalid call {invalid_text!r}.")


def _create_parser(part: PartUnderTest) -> ToolParser:
    tools = [TOOL] if part.part_class.supports_tools else []
    return part.create_instance({"tools": tools, "prompt_suffix": ""})


def _parse_chunks(tool_parser: ToolParser, chunks: Iterable[str]) -> tuple[str, list[ToolCall]]:
    parser = ResponseParser(tool_parser)
    deltas = [delta for chunk in chunks for delta in parser.parse_chunk(chunk)]
    deltas += parser.parse_chunk("", last=True)
    return "".join(delta.content for delta in deltas), [delta.tool_call for delta in deltas if delta.tool_call]
