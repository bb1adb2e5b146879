import random
from pathlib import Path

import pytest

from support import build_tiny_model, raises_zoo_error
from zoo.generation.text import GuardChain
from zoo_plugins.guards.text import PersonalData, Phrases

PHRASES = {"type": "phrases", "phrases": ["secret plan"]}


def force_output(text):
    """Return the options under which a model generates `text`, one byte at a time."""
    return {"choices": [text], "stop_tokens": [0]}


@pytest.mark.parametrize("text", ["my SeCrEt \n plan.", "my sécret pl\u200ban", "my ｓｅｃｒｅｔ plan"])
def test_phrase_is_blocked_across_case_spacing_and_tokens(text):
    stream = build_tiny_model().stream("a", guards=[PHRASES], **force_output(text))
    assert ("".join(stream), stream.completion.finish_reason) == ("my ", "blocked")
    assert bytes(stream.completion.token_ids) == b"my "


def test_phrase_inside_a_longer_word_passes():
    completion = build_tiny_model().generate("a", guards=[PHRASES], **force_output("secret planet"))
    assert (completion.text, completion.finish_reason) == ("secret planet", "stop")


def test_guards_apply_to_the_prompt():
    model = build_tiny_model()
    completion = model.generate("The secret plan is", guards=[PHRASES])
    assert (completion.text, completion.finish_reason) == ("", "blocked")
    assert model.generate("to a@b.org", guards=["personal_data"], max_new_tokens=3).text == (
        model.generate("to [redacted]", max_new_tokens=3).text
    )


@pytest.mark.parametrize(
    "personal_data",
    ["a.b+c@example.org", "(555) 123-4567", "+44 20 7946 0958", "4111 1111 1111 1111", "078-05-1120", "192.0.2.1",
     "DE89 3704 0044 0532 0130 00"],
)  # fmt: skip
def test_personal_data_is_redacted_from_text_ids_and_logprobs(personal_data):
    completion = build_tiny_model().generate(
        "a", guards=["personal_data"], logprobs=1, **force_output(f"see {personal_data} now")
    )
    assert (completion.text, completion.finish_reason, completion.logprobs) == ("see [redacted] now", "redacted", None)
    assert bytes(completion.token_ids).decode() == completion.text


def test_streamed_result_does_not_depend_on_the_chunk_boundaries():
    rng = random.Random(0)
    guards = [Phrases(phrases=("a b", "bb"), action="redact"), PersonalData()]
    for _ in range(300):
        chunks = rng.choices(["a", "b", " ", "B", "@", "x.y", "555-123-", "4567", "\n", "é"], k=12)
        guard_chain = GuardChain(guards)
        streamed_text = "".join(guard_chain.filter_text(chunk, last=index == 11) for index, chunk in enumerate(chunks))
        assert streamed_text == GuardChain(guards).filter_text("".join(chunks), last=True)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("list.txt", "\ufeffgreat danger\r\n\r\nsecret\r\n"),
        ("list.txt", '["great danger", "secret"]'),
        ("list.txt", 'great danger,\n"secret",\n'),
        ("list.json", '{"phrases": ["great danger", "secret"]}'),
        ("list.csv", "great danger,\nsecret,\n"),
        ("list.csv", "Phrase;Reason\ngreat danger;phrase\nsecret;reason\n"),
    ],
)
def test_phrase_file_blocks_its_phrases_and_nothing_else(name, content):
    Path(name).write_bytes(content.encode())
    guard = Phrases(file=Path(name))
    assert guard.find("a phrase, great danger, a reason, secret") == [(10, 22), (34, 40)]


def test_utf16_phrase_file_needs_its_encoding():
    Path("list.txt").write_bytes("secret".encode("utf-16-le"))
    guard = {"type": "phrases", "file": "list.txt"}
    with raises_zoo_error("list.txt is not UTF-8 text"):
        build_tiny_model().generate("a", guards=[guard])
    assert build_tiny_model().generate("Secret", guards=[guard | {"encoding": "utf-16-le"}]).finish_reason == "blocked"


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("list.txt", "['a', 'b']", "looks like a list"),
        ("list.csv", "a,b\n", "2 values"),
        ("other.txt", "a", "list.txt"),
    ],
)
def test_ambiguous_or_missing_phrase_file_is_rejected(name, content, message):
    Path(name).write_text(content)
    with raises_zoo_error(message):
        build_tiny_model().generate("a", guards=[{"type": "phrases", "file": name.replace("other", "list")}])
