"""Builds a `tokenizers.Tokenizer` from the files of a hub repository."""

import json
import logging
from typing import Any, Literal

import tokenizers
from tokenizers import AddedToken, decoders, models, normalizers, pre_tokenizers, processors

import zoo
from zoo_plugins.tokenizers.hub_config import TokenizerConfig, read_special_token_ids

SPACE_MARKER = "▁"
_CONTRACTIONS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_WHITESPACE = r"\s*[\r\n]+|\s+(?!\S)|\s+"
QWEN2_PATTERN = _CONTRACTIONS + r"|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|" + _WHITESPACE
LLAMA3_PATTERN = _CONTRACTIONS + r"|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|" + _WHITESPACE
QWEN3_5_PATTERN = (
    _CONTRACTIONS + r"|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|" + _WHITESPACE
)

# The tokenizer classes that vocab.json and merges.txt suffice for, with their pattern if it is not GPT-2's.
PATTERNS_BY_CLASS = {
    None: None,
    "GPT2": None,
    "CodeGen": None,
    "Bart": None,
    "Roberta": None,
    "Qwen2": QWEN2_PATTERN,
    "Qwen3_5": QWEN3_5_PATTERN,
}

# transformers uses the tokenizer.json of these model types unchanged, even if its class is LlamaTokenizer.
VERBATIM_MODEL_TYPES = ("ernie4_5", "ministral", "ministral3", "mistral", "mixtral", "phi3")


def build_backend(files: zoo.Files, config: TokenizerConfig) -> tokenizers.Tokenizer:
    """Return the tokenizer of tokenizer.json, or of vocab.json and merges.txt, with all of `config`'s tokens."""
    is_complete = files.find_file("tokenizer.json") or not files.find_file("merges.txt")
    backend = _read_tokenizer_json(files, config) if is_complete else _read_bpe_files(files, config)
    backend.no_truncation()
    backend.no_padding()
    _add_configured_tokens(backend, config, files)
    if not is_complete:
        _set_post_processor(backend, config, files)
    return backend


def build_byte_level_pre_tokenizer(pattern: str | None, add_prefix_space: bool = False) -> pre_tokenizers.PreTokenizer:
    """Return a pre-tokenizer that splits at the regular expression `pattern`, or at GPT-2's if that is None."""
    byte_level = pre_tokenizers.ByteLevel(add_prefix_space=add_prefix_space, use_regex=pattern is None)
    if pattern is None:
        return byte_level
    return pre_tokenizers.Sequence([pre_tokenizers.Split(tokenizers.Regex(pattern), "isolated"), byte_level])


def set_sentencepiece_pipeline(
    backend: tokenizers.Tokenizer, prepend_scheme: Literal["always", "first", "never"]
) -> None:
    """Make `backend` write spaces as "▁". With "first", no "▁" is inserted after a special token."""
    backend.normalizer = None
    backend.pre_tokenizer = pre_tokenizers.Metaspace(SPACE_MARKER, prepend_scheme=prepend_scheme, split=False)
    steps = [decoders.Replace(SPACE_MARKER, " "), decoders.ByteFallback(), decoders.Fuse()]
    if prepend_scheme != "never":
        steps.append(decoders.Strip(" ", left=1))
    backend.decoder = decoders.Sequence(steps)


def set_boundary_tokens(backend: tokenizers.Tokenizer, bos_id: int | None, eos_id: int | None) -> None:
    """Make `backend.encode` put `bos_id` before a text and `eos_id` after it. None adds no token."""
    tokens = {token_id: str(backend.id_to_token(token_id)) for token_id in (bos_id, eos_id) if token_id is not None}
    template = ["$A"]
    if bos_id is not None:
        template.insert(0, tokens[bos_id])
    if eos_id is not None:
        template.append(tokens[eos_id])
    special_tokens = [(token, token_id) for token_id, token in tokens.items()]
    backend.post_processor = processors.TemplateProcessing(template, special_tokens=special_tokens)


def describe_steps(component: Any) -> list[dict[str, Any]]:
    """Return the JSON form of each step of a normalizer or pre-tokenizer, which may be None."""
    if component is None:
        return []
    description = json.loads(component.__getstate__())
    return description.get("normalizers", description.get("pretokenizers", [description]))


def remove_prefix_space(description: Any, prepend_schemes: tuple[str, ...] = ("always", "first")) -> Any:
    """Return the JSON form of a tokenizer without the steps that insert a space at the start of a text.

    With `prepend_schemes=("first",)`, the steps that also insert one after each special token are kept.
    """
    if isinstance(description, list):
        return [remove_prefix_space(step, prepend_schemes) for step in description]
    if not isinstance(description, dict):
        return description
    match description:
        case {"type": "Metaspace", "prepend_scheme": scheme} if scheme in prepend_schemes:
            return description | {"prepend_scheme": "never"}
        case {"type": "Prepend"} if "always" in prepend_schemes:
            return {"type": "Sequence", "normalizers": []}
        case {"type": "ByteLevel"} if "always" in prepend_schemes:
            return description | {"add_prefix_space": False}
    containers = description.keys() & {"normalizer", "normalizers", "pre_tokenizer", "pretokenizers"}
    return description | {key: remove_prefix_space(description[key], prepend_schemes) for key in containers}


def _read_tokenizer_json(files: zoo.Files, config: TokenizerConfig) -> tokenizers.Tokenizer:
    path = files.fetch_file("tokenizer.json")
    try:
        backend = tokenizers.Tokenizer.from_file(str(path))
    except Exception as error:  # The library raises no narrower type.
        raise zoo.ZooError(f"{path} is not a valid tokenizer file: {error}") from None
    if config.class_name != "Llama" or not getattr(backend.model, "byte_fallback", False):
        return backend
    if config.model_type in VERBATIM_MODEL_TYPES:
        return backend
    if config.options.get("add_prefix_space") is False:
        set_sentencepiece_pipeline(backend, "never")
    else:
        set_sentencepiece_pipeline(backend, "always" if config.options.get("legacy") else "first")
    return backend


def _read_bpe_files(files: zoo.Files, config: TokenizerConfig) -> tokenizers.Tokenizer:
    if config.class_name not in PATTERNS_BY_CLASS or (config.model_type and not config.class_name):
        raise zoo.ZooError(
            f"{files} has no tokenizer.json, and vocab.json and merges.txt do not define the pre-tokenizer of "
            f'"{config.class_name or config.model_type}". Save the tokenizer with transformers to get that file.'
        )
    vocabulary_path = files.fetch_file("vocab.json")
    merges_path = files.fetch_file("merges.txt")
    try:
        backend = tokenizers.Tokenizer(models.BPE.from_file(str(vocabulary_path), str(merges_path)))
    except Exception as error:  # The library raises no narrower type.
        raise zoo.ZooError(f"{vocabulary_path} and {merges_path.name} are not a valid BPE: {error}") from None
    pattern = PATTERNS_BY_CLASS[config.class_name]
    if pattern is not None:
        backend.normalizer = normalizers.NFC()
    backend.pre_tokenizer = build_byte_level_pre_tokenizer(pattern, bool(config.options.get("add_prefix_space")))
    backend.decoder = decoders.ByteLevel()
    if backend.token_to_id("<|endoftext|>") is not None:
        backend.add_special_tokens(["<|endoftext|>"])
    return backend


def _add_configured_tokens(backend: tokenizers.Tokenizer, config: TokenizerConfig, files: zoo.Files) -> None:
    existing_tokens = backend.get_added_tokens_decoder()
    new_tokens = {
        token_id: token
        for token_id, token in sorted(config.added_tokens.items())
        if token_id not in existing_tokens
        or ("added_tokens_decoder" in config.options and existing_tokens[token_id] != token)
    }
    backend.add_tokens(list(new_tokens.values()))
    for token_id, token in new_tokens.items():
        if (actual_id := backend.token_to_id(token.content)) != token_id:
            message = '%s: the added token "%s" is listed with id %d. As in transformers, it gets id %d.'
            logging.getLogger("zoo").warning(message, files, token.content, token_id, actual_id)

    # A class's default token is not added to a vocabulary that lacks it, since the model has no embedding for it.
    default_texts = [text for text in config.default_tokens.values() if backend.token_to_id(text) is not None]
    default_tokens = [AddedToken(text, special=True) for text in default_texts]
    special_tokens = [*config.named_tokens.values(), *default_tokens, *config.extra_special_tokens]
    added_texts = {token.content for token in backend.get_added_tokens_decoder().values()}
    backend.add_special_tokens([token for token in special_tokens if token.content not in added_texts])


def _set_post_processor(backend: tokenizers.Tokenizer, config: TokenizerConfig, files: zoo.Files) -> None:
    tokens = config.default_tokens | {role: token.content for role, token in config.named_tokens.items()}
    token_ids = read_special_token_ids(files) | {f"{role}_id": backend.token_to_id(t) for role, t in tokens.items()}
    always_wraps = config.class_name in ("Bart", "Roberta")
    bos_id = token_ids.get("bos_token_id") if always_wraps or config.options.get("add_bos_token") else None
    eos_id = token_ids.get("eos_token_id") if always_wraps or config.options.get("add_eos_token") else None
    set_boundary_tokens(backend, bos_id, eos_id)
