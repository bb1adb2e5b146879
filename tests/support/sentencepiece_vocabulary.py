"""Llama 2's SentencePiece vocabulary, written as the tokenizer files of a hub repository."""

import functools
import json
from pathlib import Path

import tokenizers
from tokenizers import decoders, normalizers, processors

from support import get_shared_path

VOCABULARY_FILE = "ggml-vocab-llama-spm.gguf"
LLAMA_VOCAB_SIZE = 32000


def write_llama_tokenizer(directory, **tokenizer_config):
    """Write the tokenizer files into `directory`, and return a value for a variant's `tokenizer` key.

    Keywords, such as `legacy` and `chat_template`, go into tokenizer_config.json.
    Example: `build_tiny_model(vocab_size=LLAMA_VOCAB_SIZE, tokenizer=write_llama_tokenizer("llama"))`.
    """
    directory = Path(directory)
    directory.mkdir(parents=True, exist_ok=True)
    defaults = {
        "tokenizer_class": "LlamaTokenizer",
        "bos_token": "<s>",
        "eos_token": "</s>",
        "unk_token": "<unk>",
        "legacy": False,
    }
    (directory / "tokenizer.json").write_text(_build_tokenizer_json(), encoding="utf-8")
    (directory / "tokenizer_config.json").write_text(json.dumps(defaults | tokenizer_config))
    return {"type": "hub", "source": str(directory.resolve())}


@functools.cache
def _build_tokenizer_json():
    vocabulary = {token: token_id for token_id, token in enumerate(_read_tokens())}
    merges = []
    for token in vocabulary:  # The vocabulary is sorted by descending score, except that runs of spaces merge last.
        pairs = [(token[:index], token[index:]) for index in range(1, len(token))]
        merges += [(left, right) for left, right in pairs if left in vocabulary and right in vocabulary]
    merges.sort(key=lambda pair: set("".join(pair)) == {"▁"})
    model = tokenizers.models.BPE(vocabulary, merges, unk_token="<unk>", fuse_unk=True, byte_fallback=True)
    backend = tokenizers.Tokenizer(model)
    backend.add_special_tokens(["<unk>", "<s>", "</s>"])
    backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    backend.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", left=1)]
    )
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    return backend.to_str()


def _read_tokens():
    """Parse the one array that is needed, since `gguf.GGUFReader` takes seconds for this file."""
    content = get_shared_path(VOCABULARY_FILE).read_bytes()
    key = b"tokenizer.ggml.tokens"
    offset = content.index(key) + len(key) + 16  # The value type, the element type and the element count.
    tokens = []
    for _ in range(LLAMA_VOCAB_SIZE):
        length = int.from_bytes(content[offset : offset + 8], "little")
        tokens.append(content[offset + 8 : offset + 8 + length].decode())
        offset += 8 + length
    return tokens
