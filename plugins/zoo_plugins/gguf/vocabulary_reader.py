"""Builds a `tokenizers.Tokenizer` that gives llama.cpp's ids from GGUF metadata."""

from typing import Any

import tokenizers
from tokenizers import AddedToken, decoders, models, normalizers, pre_tokenizers

from zoo_plugins.gguf.vocabulary_format import (
    END_ID_KEYS,
    KEY_PREFIX,
    NAME_KEY,
    PHI3_NAME,
    PHI3_UNSTRIPPED_TOKENS,
    PLACEHOLDER_EOS_KEY,
    PLACEHOLDER_MERGE,
    PRE_TOKENIZERS,
    PreTokenizer,
    TokenType,
)
from zoo_plugins.tokenizers.hub_backend import (
    SPACE_MARKER,
    build_byte_level_pre_tokenizer,
    set_boundary_tokens,
    set_sentencepiece_pipeline,
)

type Metadata = dict[str, Any]

# llama.cpp stops at these by their text, so files often do not list them.
END_OF_TURN_TOKENS = ("<end_of_turn>", "<|end|>", "<|eom_id|>", "<|eot_id|>", "<|im_end|>")
SPECIAL_TYPES = (TokenType.UNKNOWN, TokenType.CONTROL)
SENTENCEPIECE_DEFAULTS = {"unknown_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}


def get_vocabulary_fields(metadata: Metadata) -> Metadata:
    """Return the `tokenizer.ggml` keys without that prefix, and with llama.cpp's default ids."""
    fields = {key.removeprefix(KEY_PREFIX): value for key, value in metadata.items() if key.startswith(KEY_PREFIX)}
    if fields.get("model") == "llama":
        fields = SENTENCEPIECE_DEFAULTS | fields
    if metadata.get(PLACEHOLDER_EOS_KEY):
        del fields["eos_token_id"]
    token_count = len(fields.get("tokens", ()))
    return {key: value for key, value in fields.items() if not key.endswith("_token_id") or value < token_count}


def find_unsupported_feature(metadata: Metadata) -> str | None:
    """Return why the file's tokenizer cannot be built, or None if it can."""
    model = metadata.get(KEY_PREFIX + "model")
    if model not in ("llama", "gpt2"):
        return f'the tokenizer model "{model}" is not supported'
    name = metadata.get(KEY_PREFIX + "pre")
    if model == "gpt2" and _find_pre_tokenizer(name) is None:
        return f'the pre-tokenizer "{name}" is not supported'
    return None


def build_backend(metadata: Metadata) -> tokenizers.Tokenizer:
    """Return the tokenizer that the metadata describes. `find_unsupported_feature` must have returned None."""
    fields = get_vocabulary_fields(metadata)
    tokens = list(fields["tokens"])
    token_types = list(fields.get("token_type") or [TokenType.NORMAL] * len(tokens))
    while token_types[-1] == TokenType.UNUSED:  # Padding up to the embedding's size.
        tokens.pop()
        token_types.pop()
    vocabulary = {token: token_id for token_id, token in enumerate(tokens)}
    if fields["model"] == "llama":
        backend = _build_sentencepiece_backend(vocabulary, token_types, fields)
        adds_bos_by_default = True
    else:
        pre_tokenizer = _find_pre_tokenizer(fields["pre"])
        assert pre_tokenizer is not None
        backend = _build_byte_level_backend(vocabulary, fields["merges"], pre_tokenizer)
        adds_bos_by_default = pre_tokenizer.ignores_merges

    is_phi3 = PHI3_NAME.search(metadata.get(NAME_KEY, "")) is not None
    added_tokens = []
    for token, token_type in zip(tokens, token_types, strict=True):
        if token_type in (*SPECIAL_TYPES, TokenType.USER_DEFINED):
            strips_whitespace = is_phi3 and token not in PHI3_UNSTRIPPED_TOKENS
            is_special = token_type in SPECIAL_TYPES
            added_tokens.append(AddedToken(token, normalized=False, special=is_special, rstrip=strips_whitespace))
    backend.add_tokens(added_tokens)
    bos_id = fields.get("bos_token_id") if fields.get("add_bos_token", adds_bos_by_default) else None
    eos_id = fields.get("eos_token_id") if fields.get("add_eos_token") else None
    set_boundary_tokens(backend, bos_id, eos_id)
    return backend


def list_end_ids(fields: Metadata, backend: tokenizers.Tokenizer, chat_template: str | None) -> list[int]:
    """Return the declared end tokens, and the end-of-turn tokens that the chat template uses."""
    declared_ids = [fields.get(key) for key in END_ID_KEYS]
    turn_ids = [backend.token_to_id(token) for token in END_OF_TURN_TOKENS if token in (chat_template or "")]
    return [token_id for token_id in dict.fromkeys([*declared_ids, *turn_ids]) if token_id is not None]


def _find_pre_tokenizer(name: object) -> PreTokenizer | None:
    return next((pre_tokenizer for pre_tokenizer in PRE_TOKENIZERS if name in pre_tokenizer.names), None)


def _build_sentencepiece_backend(
    vocabulary: dict[str, int], token_types: list[int], fields: Metadata
) -> tokenizers.Tokenizer:
    """SentencePiece merges the adjacent pair whose concatenation has the highest score, which a BPE does by rank."""
    scores = fields.get("scores") or [0.0] * len(fields["tokens"])
    merges = []
    for token in sorted(vocabulary, key=lambda token: -scores[vocabulary[token]]):
        if token_types[vocabulary[token]] in SPECIAL_TYPES:  # Ordinary text must never merge into one.
            continue
        for index in range(1, len(token)):
            if token[:index] in vocabulary and token[index:] in vocabulary:
                merges.append((token[:index], token[index:]))
    unknown_token = fields["tokens"][fields["unknown_token_id"]]
    backend = tokenizers.Tokenizer(models.BPE(vocabulary, merges, unk_token=unknown_token, byte_fallback=True))
    if not fields.get("add_space_prefix", True):
        set_sentencepiece_pipeline(backend, "never")
        return backend
    set_sentencepiece_pipeline(backend, "always")
    # Unlike the Metaspace pre-tokenizer, llama.cpp also inserts the prefix before a text that starts with a space.
    backend.normalizer = normalizers.Prepend(SPACE_MARKER)
    return backend


def _build_byte_level_backend(
    vocabulary: dict[str, int], merge_texts: list[str], pre_tokenizer: PreTokenizer
) -> tokenizers.Tokenizer:
    pairs = (text.partition(" ") for text in merge_texts if text != PLACEHOLDER_MERGE)
    merges = [(left, right) for left, _, right in pairs]
    backend = tokenizers.Tokenizer(models.BPE(vocabulary, merges, ignore_merges=pre_tokenizer.ignores_merges))
    steps = build_byte_level_pre_tokenizer(pre_tokenizer.pattern)
    if pre_tokenizer.splits_digits:
        steps = pre_tokenizers.Sequence([pre_tokenizers.Digits(individual_digits=True), steps])
    backend.pre_tokenizer = steps
    backend.decoder = decoders.ByteLevel()
    return backend
