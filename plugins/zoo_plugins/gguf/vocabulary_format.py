"""The constants of GGUF's tokenizer metadata, which import and export share."""

import re
from dataclasses import dataclass
from enum import IntEnum

from zoo_plugins.tokenizers.hub_backend import LLAMA3_PATTERN, QWEN2_PATTERN, QWEN3_5_PATTERN

KEY_PREFIX = "tokenizer.ggml."
END_ID_KEYS = ("eos_token_id", "eot_token_id", "eom_token_id")
CHAT_TEMPLATE_KEY = "tokenizer.chat_template"
TOKENIZER_JSON_KEY = "tokenizer.huggingface.json"

# llama.cpp needs an EOS id and a merge. These mark the placeholders that are written if a tokenizer has none.
PLACEHOLDER_EOS_KEY = "tokenizer.gpt_zoo.placeholder_eos"
PLACEHOLDER_MERGE = "▁ ▁"  # It never applies, because the byte-level alphabet lacks this character.

# If the model's name matches, llama.cpp makes added tokens strip the whitespace after them, except these three.
NAME_KEY = "general.name"
PHI3_NAME = re.compile("phi-?3", re.IGNORECASE)
PHI3_UNSTRIPPED_TOKENS = ("<unk>", "<s>", "<|endoftext|>")


class TokenType(IntEnum):
    """The values of `tokenizer.ggml.token_type`."""

    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4
    UNUSED = 5
    BYTE = 6


@dataclass(frozen=True)
class PreTokenizer:
    """One of llama.cpp's built-in ways to split text for a byte-level BPE."""

    names: tuple[str, ...]
    """The values of `tokenizer.ggml.pre` that select it. Export writes the first."""

    pattern: str | None = None
    """The regular expression, or None for GPT-2's."""

    splits_digits: bool = False
    ignores_merges: bool = False
    """Whether a word that is in the vocabulary is always one token. llama.cpp then also adds BOS by default."""


_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_WORD_START = r"[^\r\n\p{L}\p{N}]?"
_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
_REMAINDER = r"| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
TEKKEN_PATTERN = rf"{_WORD_START}{_UPPER}*{_LOWER}+|{_WORD_START}{_UPPER}+{_LOWER}*|\p{{N}}{_REMAINDER}"
GPT4O_PATTERN = (
    rf"{_WORD_START}{_UPPER}*{_LOWER}+{_CONTRACTION}|{_WORD_START}{_UPPER}+{_LOWER}*{_CONTRACTION}"
    rf"|\p{{N}}{{1,3}}{_REMAINDER}"
)

PRE_TOKENIZERS = (
    PreTokenizer(("gpt-2", "phi-2", "mpt", "olmo", "jais")),
    PreTokenizer(("smollm", "starcoder", "refact", "command-r", "codeshell", "exaone"), splits_digits=True),
    PreTokenizer(("qwen2", "deepseek-r1-qwen", "stablelm2"), QWEN2_PATTERN),
    PreTokenizer(("qwen35",), QWEN3_5_PATTERN),
    PreTokenizer(("llama-bpe", "llama3", "llama-v3", "lfm2", "falcon3"), LLAMA3_PATTERN, ignores_merges=True),
    PreTokenizer(("dbrx", "smaug-bpe"), LLAMA3_PATTERN),
    PreTokenizer(("tekken",), TEKKEN_PATTERN, ignores_merges=True),
    PreTokenizer(("gpt-4o", "llama4"), GPT4O_PATTERN),
)
