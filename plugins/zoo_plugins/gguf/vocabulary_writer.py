"""Describes a tokenizer as GGUF metadata. llama.cpp has its own tokenizers, and selects one by name."""

import json
import logging
from typing import Any

import zoo
from zoo_plugins.gguf.vocabulary_format import (
    CHAT_TEMPLATE_KEY,
    END_ID_KEYS,
    KEY_PREFIX,
    NAME_KEY,
    PHI3_NAME,
    PHI3_UNSTRIPPED_TOKENS,
    PLACEHOLDER_EOS_KEY,
    PLACEHOLDER_MERGE,
    PRE_TOKENIZERS,
    TOKENIZER_JSON_KEY,
    TokenType,
)
from zoo_plugins.gguf.vocabulary_reader import Metadata, build_backend
from zoo_plugins.tokenizers.hub import BYTE_TOKEN, HubTokenizer
from zoo_plugins.tokenizers.hub_backend import SPACE_MARKER, describe_steps

logger = logging.getLogger("zoo")

ORDINARY_TEXT = "It's 1984:  the CamelCase cat sat,\n\tand\n\nthen left. naïve 中文 🙂"
DECOMPOSED_TEXT = "cafe\u0301"


def build_vocabulary_metadata(tokenizer: zoo.Tokenizer, vocab_size: int, model_name: str) -> Metadata:
    """Return the `tokenizer` keys for a model with `vocab_size` rows in its embedding, and the model's name.

    Raises:
        ZooError: If llama.cpp has no tokenizer that gives the same ids for ordinary text.
    """
    if not isinstance(tokenizer, HubTokenizer):
        raise zoo.ZooError("GGUF cannot express the tokenizer: it has no tokenizer.json.")
    model = json.loads(tokenizer.backend.to_str())["model"]
    if model["type"] != "BPE":
        raise zoo.ZooError(f"GGUF cannot express the tokenizer: it is a {model['type']} model and not a BPE.")
    if tokenizer.vocab_size > vocab_size:
        logger.warning("The tokens with ids from %d have no embedding, and are omitted.", vocab_size)
    tokens = [tokenizer.backend.id_to_token(token_id) for token_id in range(vocab_size)]
    fields: Metadata = {
        "tokens": [f"[PAD{token_id}]" if token is None else token for token_id, token in enumerate(tokens)],
        "token_type": _list_token_types(tokenizer, tokens, model["byte_fallback"]),
    }
    if model["byte_fallback"]:
        fields |= _describe_sentencepiece(tokenizer, model, fields["tokens"])
    else:
        fields |= _describe_byte_level_bpe(tokenizer, model)
    fields |= _describe_special_tokens(tokenizer, vocab_size)

    metadata = {KEY_PREFIX + key: value for key, value in fields.items()}
    if _has_phi3_tokens(tokenizer) or not PHI3_NAME.search(model_name):
        metadata[NAME_KEY] = model_name
    if not tokenizer.end_ids:  # With no EOS id, llama.cpp would stop at id 11, which is ordinary text.
        metadata |= {KEY_PREFIX + "eos_token_id": 0, PLACEHOLDER_EOS_KEY: True}
    if tokenizer.chat_template:
        metadata[CHAT_TEMPLATE_KEY] = tokenizer.chat_template
    if differences := _list_differences(tokenizer, metadata):
        logger.warning("llama.cpp gives other token ids than this tokenizer for %s.", " and for ".join(differences))
        metadata[TOKENIZER_JSON_KEY] = tokenizer.backend.to_str()  # Import then restores the exact tokenizer.
    return metadata


def _has_phi3_tokens(tokenizer: HubTokenizer) -> bool:
    """llama.cpp fails to load a model that is named like Phi-3 and lacks these tokens."""
    added_tokens = tokenizer.backend.get_added_tokens_decoder().values()
    added_texts = {token.content for token in added_tokens}
    return added_texts >= {"</s>", *PHI3_UNSTRIPPED_TOKENS} and any(token.rstrip for token in added_tokens)


def _list_token_types(tokenizer: HubTokenizer, tokens: list[str | None], is_sentencepiece: bool) -> list[int]:
    added_tokens = tokenizer.backend.get_added_tokens_decoder()

    def get_token_type(token_id: int, token: str | None) -> TokenType:
        if token is None:
            return TokenType.UNUSED
        if is_sentencepiece and BYTE_TOKEN.fullmatch(token):
            return TokenType.BYTE
        if token_id not in added_tokens:
            return TokenType.NORMAL
        if added_tokens[token_id].special:
            return TokenType.CONTROL
        # llama.cpp would print the markers of a user-defined token, and Gemma has runs of them.
        return TokenType.NORMAL if is_sentencepiece and SPACE_MARKER in token else TokenType.USER_DEFINED

    return [int(get_token_type(token_id, token)) for token_id, token in enumerate(tokens)]


def _describe_sentencepiece(tokenizer: HubTokenizer, model: dict[str, Any], tokens: list[str]) -> Metadata:
    """SentencePiece merges by score, so an earlier merge gets a higher one."""
    merge_ranks: dict[str, int] = {}
    for rank, (left, right) in enumerate(model["merges"]):
        merge_ranks.setdefault(left + right, rank)
    first_token = tokenizer.backend.encode("a", add_special_tokens=False).tokens[0]
    return {
        "model": "llama",
        "scores": [-float(merge_ranks.get(token, len(model["merges"]))) for token in tokens],
        "add_space_prefix": first_token.startswith(SPACE_MARKER),
    }


def _describe_byte_level_bpe(tokenizer: HubTokenizer, model: dict[str, Any]) -> Metadata:
    steps = describe_steps(tokenizer.backend.pre_tokenizer)
    splits_digits = steps[:1] == [{"type": "Digits", "individual_digits": True}]
    match steps[1:] if splits_digits else steps:
        case [{"type": "ByteLevel", "use_regex": True}]:
            pattern = None
        case [{"type": "Split", "pattern": {"Regex": pattern}}, {"type": "ByteLevel", "use_regex": False}]:
            pass
        case _:
            pattern = "unsupported"
    candidates = [entry for entry in PRE_TOKENIZERS if (entry.pattern, entry.splits_digits) == (pattern, splits_digits)]
    if not candidates:
        raise zoo.ZooError("GGUF cannot express the tokenizer: llama.cpp has no equivalent of its pre-tokenizer.")
    pre_tokenizer = max(candidates, key=lambda entry: entry.ignores_merges == model["ignore_merges"])
    merges = [" ".join(pair) for pair in model["merges"]]
    return {"model": "gpt2", "pre": pre_tokenizer.names[0], "merges": merges or [PLACEHOLDER_MERGE]}


def _describe_special_tokens(tokenizer: HubTokenizer, vocab_size: int) -> Metadata:
    ids_by_role = {role: tokenizer.backend.token_to_id(token) for role, token in tokenizer.template_tokens.items()}
    # llama.cpp passes the EOS token to the chat template, so the template's `eos_token` comes first.
    end_ids = sorted(tokenizer.end_ids, key=lambda token_id: token_id != ids_by_role.get("eos_token"))
    if len(end_ids) > len(END_ID_KEYS):
        logger.warning("GGUF holds %d end tokens, so %s are omitted.", len(END_ID_KEYS), end_ids[len(END_ID_KEYS) :])
    token_ids = dict(zip(END_ID_KEYS, end_ids, strict=False)) | {
        "bos_token_id": tokenizer.start_id,
        "unknown_token_id": ids_by_role.get("unk_token"),
        "padding_token_id": ids_by_role.get("pad_token"),
    }
    added_token_mask = tokenizer.backend.encode("a").special_tokens_mask
    flags = {"add_bos_token": added_token_mask[:1] == [1], "add_eos_token": added_token_mask[-1:] == [1]}
    return flags | {key: token_id for key, token_id in token_ids.items() if token_id in range(vocab_size)}


def _list_differences(tokenizer: HubTokenizer, metadata: Metadata) -> list[str]:
    """Return the kinds of text for which the metadata's tokenizer gives other ids."""
    unsupported_normalizers = [
        step["type"]
        for step in describe_steps(tokenizer.backend.normalizer)
        if step["type"] not in ("NFC", "Prepend", "Replace")
    ]
    if unsupported_normalizers:
        raise zoo.ZooError(f"GGUF cannot express the tokenizer: llama.cpp has no {unsupported_normalizers[0]} step.")
    backend = build_backend(metadata)
    if backend.encode(ORDINARY_TEXT).ids != tokenizer.encode(ORDINARY_TEXT):
        raise zoo.ZooError("GGUF cannot express the tokenizer: llama.cpp would give other ids for ordinary text.")
    special_tokens = [token for token in tokenizer.special_tokens if backend.token_to_id(token) is not None]
    samples = {
        "text that is not in Unicode normalization form NFC": DECOMPOSED_TEXT,
        "text that starts with a space": " a",
        "the whitespace next to a special token": "".join(f"a {token} a{token}a" for token in special_tokens),
    }
    return [kind for kind, text in samples.items() if backend.encode(text).ids != tokenizer.encode(text)]
