"""Converts any tokenizer to a tokenizer.json, which is what other tools read."""

import copy
import tempfile
from pathlib import Path

import tokenizers
from tokenizers import decoders, models, pre_tokenizers

import zoo
from zoo_plugins.tokenizers.alphabet import encode_byte_level_token
from zoo_plugins.tokenizers.hub import HubTokenizer
from zoo_plugins.tokenizers.marian import MarianTokenizer

PortableTokenizer = HubTokenizer | MarianTokenizer

SAMPLE_TEXTS = ("It's 1984:  the cat sat,\n\tand\n\nthen left. ", "naïve 中文 🙂")


def build_portable_tokenizer(model: zoo.Model) -> PortableTokenizer:
    """Return a tokenizer whose saved files transformers reads. Its EOS ids include the variant's `stop_tokens`.

    Raises:
        ZooError: If no tokenizer.json produces the same ids.
    """
    original = model.tokenizer
    tokenizer = copy.copy(original) if isinstance(original, PortableTokenizer) else _convert_tokenizer(model)
    stop_token_ids = model.variant.generation.get("stop_tokens") or ()
    tokenizer.end_ids = list(dict.fromkeys([*original.end_ids, *stop_token_ids]))
    tokenizer.ids = tokenizer.ids | {"eos_token_id": tokenizer.end_ids or None}
    return tokenizer


def _convert_tokenizer(model: zoo.Model) -> HubTokenizer:
    original = model.tokenizer
    with tempfile.TemporaryDirectory() as directory:
        original.save(Path(directory))
        if not zoo.Files.open_location(directory).find_file("tokenizer.json", "merges.txt"):
            _build_byte_tokenizer(original).save(str(Path(directory, "tokenizer.json")))
        converted = HubTokenizer(source=directory)
    vocabulary_sample = original.decode(range(min(original.vocab_size, 100)))
    for text in [*SAMPLE_TEXTS, vocabulary_sample]:
        try:
            expected_ids = original.encode(text)
        except zoo.ZooError:  # The vocabulary lacks one of its characters.
            continue
        if converted.encode(text) != expected_ids:
            name = model.variant["tokenizer"].name
            raise zoo.ZooError(f'the tokenizer "{name}" cannot be written as a tokenizer.json for other tools.')
    converted.start_id = original.start_id
    converted.chat_template = original.chat_template
    converted.template_tokens = original.template_tokens
    converted.model_max_length = model.variant["context_length"]
    converted.ids = {"bos_token_id": original.start_id}
    return converted


def _build_byte_tokenizer(original: zoo.Tokenizer) -> tokenizers.Tokenizer:
    vocabulary = {encode_byte_level_token(token): token_id for token_id, token in enumerate(original.token_bytes())}
    backend = tokenizers.Tokenizer(models.BPE(vocabulary, merges=[]))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    return backend
