"""Reads the tokenizer settings that a hub repository spreads over several files, with transformers' precedence."""

from dataclasses import dataclass
from typing import Any

from tokenizers import AddedToken

import zoo

TOKEN_ROLES = ("bos_token", "eos_token", "unk_token", "pad_token", "sep_token", "cls_token", "mask_token")
TOKEN_ID_KEYS = ("bos_token_id", "eos_token_id", "pad_token_id", "decoder_start_token_id")
ADDED_TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
CHAT_TEMPLATE_FILES = {"default": "chat_template.jinja", "tool_use": "additional_chat_templates/tool_use.jinja"}

_END_OF_TEXT_DEFAULTS = dict.fromkeys(("bos_token", "eos_token", "unk_token"), "<|endoftext|>")
_SENTENCEPIECE_DEFAULTS = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
_ROBERTA_DEFAULTS = _SENTENCEPIECE_DEFAULTS | {
    "sep_token": "</s>",
    "cls_token": "<s>",
    "pad_token": "<pad>",
    "mask_token": "<mask>",
}
_QWEN_DEFAULTS = dict.fromkeys(("eos_token", "unk_token", "pad_token"), "<|endoftext|>")

# The special tokens that each tokenizer class of transformers has if the repository names none.
DEFAULT_TOKENS_BY_CLASS = {
    "Bart": _ROBERTA_DEFAULTS,
    "CodeGen": _END_OF_TEXT_DEFAULTS,
    "CodeLlama": _SENTENCEPIECE_DEFAULTS,
    "Cohere": {"bos_token": "<BOS_TOKEN>", "eos_token": "<|END_OF_TURN_TOKEN|>", "pad_token": "<PAD>"},
    "Gemma": {"bos_token": "<bos>", "eos_token": "<eos>", "unk_token": "<unk>", "pad_token": "<pad>"},
    "GPT2": _END_OF_TEXT_DEFAULTS,
    "GPTNeoX": _END_OF_TEXT_DEFAULTS | {"pad_token": "<|padding|>"},
    "Llama": _SENTENCEPIECE_DEFAULTS,
    "OpenAIGPT": {"unk_token": "<unk>"},
    "Qwen2": _QWEN_DEFAULTS,
    "Qwen3_5": _QWEN_DEFAULTS,
    "Roberta": _ROBERTA_DEFAULTS,
    "T5": {"eos_token": "</s>", "unk_token": "<unk>", "pad_token": "<pad>"},
}

# The model types that imply a tokenizer class if the repository names none.
MODEL_TYPES_BY_CLASS = {
    "Bart": ("bart",),
    "Cohere": ("cohere2",),
    "Gemma": ("gemma", "gemma2", "gemma3", "gemma3_text"),
    "GPT2": ("gpt2", "gpt_neo", "gptj", "opt", "phi", "starcoder2"),
    "GPTNeoX": ("gpt_neox", "mamba2", "olmo", "olmoe"),
    "OpenAIGPT": ("openai-gpt",),
    "Qwen2": ("qwen2", "qwen2_moe", "qwen3", "qwen3_moe", "qwen3_next", "qwen3_vl"),
    "Qwen3_5": ("qwen3_5", "qwen3_5_text"),
    "T5": ("t5",),
}


@dataclass(frozen=True)
class TokenizerConfig:
    """A repository's tokenizer settings, other than the vocabulary."""

    class_name: str | None
    """The tokenizer class of transformers, without "Tokenizer" and "Fast"."""

    model_type: str | None
    options: dict[str, Any]
    """The content of tokenizer_config.json."""

    named_tokens: dict[str, AddedToken]
    """The special tokens that the files give a role, such as `bos_token`."""

    extra_special_tokens: list[AddedToken]
    added_tokens: dict[int, AddedToken]
    """Tokens by id, which tokenizer.json may lack."""

    @property
    def default_tokens(self) -> dict[str, str]:
        """The class's special tokens for the roles that the files do not mention."""
        defaults = DEFAULT_TOKENS_BY_CLASS.get(self.class_name or "", {})
        return {role: token for role, token in defaults.items() if role not in self.options}


def read_tokenizer_config(files: zoo.Files) -> TokenizerConfig:
    """Merge tokenizer_config.json with the legacy files, which count only if it has no `added_tokens_decoder`."""
    options = files.read_json("tokenizer_config.json")
    is_legacy = "added_tokens_decoder" not in options
    if is_legacy:
        options |= files.read_json("special_tokens_map.json")
    model_config = files.read_json("config.json")
    try:
        named_tokens = {role: _parse_token(options[role]) for role in TOKEN_ROLES if options.get(role)}
        extra_entries = options.get("extra_special_tokens") or options.get("additional_special_tokens") or []
        if isinstance(extra_entries, dict):
            named_tokens |= {role: _parse_token(entry) for role, entry in extra_entries.items()}
            extra_entries = []
        extra_tokens = [_parse_token(entry) for entry in extra_entries]
        if is_legacy:
            special_texts = {token.content for token in [*named_tokens.values(), *extra_tokens]}
            added_tokens = {
                int(token_id): AddedToken(text, special=text in special_texts)
                for text, token_id in files.read_json("added_tokens.json").items()
            }
        else:
            entries = options["added_tokens_decoder"]
            added_tokens = {int(token_id): _parse_token(entry, special=False) for token_id, entry in entries.items()}
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise zoo.ZooError(f"{files}: a special or added token is malformed: {error!r}.") from None
    class_name = _resolve_class_name(options, model_config)
    return TokenizerConfig(
        class_name, model_config.get("model_type"), options, named_tokens, extra_tokens, added_tokens
    )


def read_chat_template(files: zoo.Files, options: dict[str, Any]) -> str | None:
    """Return the chat template. Jinja files take precedence over the tokenizer's `options`."""
    if files.find_file(CHAT_TEMPLATE_FILES["default"]):
        paths = {
            name: files.fetch_file(file_name)
            for name, file_name in CHAT_TEMPLATE_FILES.items()
            if files.find_file(file_name)
        }
        templates = {name: path.read_text(encoding="utf-8-sig") for name, path in paths.items()}
    else:
        entries = options.get("chat_template") or files.read_json("chat_template.json").get("chat_template")
        if not isinstance(entries, list):
            return entries
        templates = {entry["name"]: entry["template"] for entry in entries}
    return combine_chat_templates(templates.get("default"), templates.get("tool_use"))


def combine_chat_templates(default_template: str | None, tool_template: str | None) -> str | None:
    """Return one template that renders a chat with `tool_template` if it has tools, as transformers would."""
    if not default_template or not tool_template:
        return default_template
    # Jinja drops a newline that ends a template or follows a tag.
    tool_template = tool_template.removesuffix("\n")
    default_template = default_template.removesuffix("\n")
    return f"{{% if tools %}}\n{tool_template}{{%+ else %}}\n{default_template}{{%+ endif %}}"


def read_special_token_ids(files: zoo.Files) -> dict[str, Any]:
    """Return the `TOKEN_ID_KEYS` that are set. generation_config.json takes precedence over config.json."""
    model_config = files.read_json("config.json")
    configs = [model_config.get("text_config") or {}, model_config, files.read_json("generation_config.json")]
    return {key: config[key] for config in configs for key in TOKEN_ID_KEYS if config.get(key) is not None}


def get_start_and_end_ids(special_token_ids: dict[str, Any]) -> tuple[int | None, list[int]]:
    """Return a tokenizer's `start_id` and `end_ids` for the result of `read_special_token_ids`."""
    start_id = special_token_ids.get("decoder_start_token_id", special_token_ids.get("bos_token_id"))
    end_ids = special_token_ids.get("eos_token_id")
    return start_id, [end_ids] if isinstance(end_ids, int) else list(end_ids or ())


def _parse_token(entry: str | dict[str, Any], special: bool = True) -> AddedToken:
    if isinstance(entry, str):
        return AddedToken(entry, special=special)
    flags = {flag: entry[flag] for flag in ADDED_TOKEN_FLAGS if flag in entry}
    if special:
        flags["special"] = True
    return AddedToken(entry["content"], **flags)


def _resolve_class_name(options: dict[str, Any], model_config: dict[str, Any]) -> str | None:
    if declared_class := options.get("tokenizer_class") or model_config.get("tokenizer_class"):
        return str(declared_class).removesuffix("Fast").removesuffix("Tokenizer")
    model_type = model_config.get("model_type")
    return next((name for name, model_types in MODEL_TYPES_BY_CLASS.items() if model_type in model_types), None)
