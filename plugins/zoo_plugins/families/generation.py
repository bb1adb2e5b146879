"""Converts between a model's generation_config.json and the keywords of `generate`."""

import json
import math
from typing import Any, NamedTuple

import zoo

Table = dict[str, Any]


class Setting(NamedTuple):
    """The keyword of `generate` for one of transformers' settings, and the value at which the setting has no effect."""

    keyword: str
    neutral_value: object = None


GENERAL_SETTINGS = {
    "max_new_tokens": Setting("max_new_tokens"),
    "min_new_tokens": Setting("min_new_tokens", 0),
    "max_length": Setting("max_total_tokens"),
    "min_length": Setting("min_total_tokens", 0),
    "repetition_penalty": Setting("repetition_penalty", 1.0),
    "encoder_repetition_penalty": Setting("encoder_repetition_penalty", 1.0),
    "no_repeat_ngram_size": Setting("no_repeat_ngram", 0),
    "exponential_decay_length_penalty": Setting("exponential_decay_length_penalty"),
    "sequence_bias": Setting("sequence_bias", []),
    "begin_suppress_tokens": Setting("begin_suppress_tokens", []),
    "forced_bos_token_id": Setting("first_token"),
    "forced_eos_token_id": Setting("last_token"),
    "stop_strings": Setting("stop", []),
}
SAMPLING_SETTINGS = {
    "temperature": Setting("temperature"),
    "top_h": Setting("top_h"),
    "top_k": Setting("top_k", 0),
    "top_p": Setting("top_p", 1.0),
    "min_p": Setting("min_p", 0.0),
    "typical_p": Setting("typical_p", 1.0),
    "epsilon_cutoff": Setting("epsilon_cutoff", 0.0),
    "eta_cutoff": Setting("eta_cutoff", 0.0),
}
BEAM_SETTINGS = {
    "num_beams": Setting("beams", 1),
    "length_penalty": Setting("length_penalty", 1.0),
    "early_stopping": Setting("early_stopping", False),
}
CONVERTED_SETTINGS = frozenset({"do_sample", "suppress_tokens", "bad_words_ids"})
# The settings that change transformers' output and have no keyword, with the value at which they have no effect.
UNSUPPORTED_SETTINGS = {
    "constraints": None,
    "diversity_penalty": 0.0,
    "dola_layers": None,
    "encoder_no_repeat_ngram_size": 0,
    "force_words_ids": None,
    "forced_decoder_ids": None,
    "guidance_scale": 1.0,
    "max_time": None,
    "num_beam_groups": 1,
    "num_return_sequences": 1,
    "penalty_alpha": 0.0,
    "remove_invalid_values": False,
    "renormalize_logits": False,
    "token_healing": False,
    "watermarking_config": None,
}
TOKENIZER_SETTINGS = frozenset({"bos_token_id", "eos_token_id", "pad_token_id", "decoder_start_token_id"})
# These select what transformers returns or how fast it runs, or are metadata. They do not change the tokens.
HARMLESS_PREFIXES = (
    *("_", "transformers_version", "output_", "return_dict"),
    *("use_cache", "cache_", "max_cache_len", "compile_config", "disable_compile", "continuous_batching_config"),
    *("low_memory", "prefill_chunk_size", "use_mtp", "speculation_type", "is_assistant", "assistant_"),
    *("num_assistant_tokens", "prompt_lookup_num_tokens", "max_matching_ngram_size", "target_lookbehind"),
)
SAMPLING_DEFAULTS = {"temperature": 1.0, "top_k": 50}  # transformers' values when do_sample is set
DEFAULT_MAX_LENGTH = 20  # transformers' default, which its older versions wrote to every config.json
CONTEXT_LENGTH_KEYS = ("max_position_embeddings", "n_positions")


def read_generation(files: zoo.Files, has_encoder: bool) -> Table:
    """Return the generation defaults in `files` as keywords of `generate`.

    `list_unapplied_settings` names the settings that the result does not contain.
    """
    return _convert_settings(files, has_encoder)[0]


def list_unapplied_settings(files: zoo.Files, has_encoder: bool) -> list[str]:
    """Return one sentence for each generation setting in `files` that `read_generation` cannot apply."""
    return [
        f"the generation setting {name}={json.dumps(value):.60} is not applied."
        for name, value in _convert_settings(files, has_encoder)[1].items()
    ]


def build_generation_config(model: zoo.Model) -> Table:
    """Return the content of generation_config.json for the defaults of `model`, with its EOS ids."""
    return _convert_keywords(model)[0]


def list_unexported_keywords(model: zoo.Model) -> list[str]:
    """Return the generation defaults of `model` that generation_config.json cannot express."""
    return _convert_keywords(model)[1]


def _convert_settings(files: zoo.Files, has_encoder: bool) -> tuple[Table, Table]:
    """Return the keywords of `generate`, and the settings that have none."""
    settings = _read_settings(files)
    unapplied = {
        name: value
        for name, value in settings.items()
        if not is_handled(name) and value != UNSUPPORTED_SETTINGS.get(name)
    }
    active_settings = dict(GENERAL_SETTINGS)
    if settings.get("num_beams", 1) > 1:
        active_settings |= BEAM_SETTINGS
        if settings.get("do_sample"):  # beam sampling
            unapplied |= {name: settings[name] for name in ("do_sample", *SAMPLING_SETTINGS) if name in settings}
    elif settings.get("do_sample"):
        active_settings |= SAMPLING_SETTINGS
        settings = SAMPLING_DEFAULTS | settings

    if "begin_suppress_tokens" in settings and "forced_bos_token_id" in settings and has_encoder:
        unapplied["begin_suppress_tokens"] = settings["begin_suppress_tokens"]  # it would apply to the second token
    if isinstance(settings.get("forced_eos_token_id"), list):
        unapplied["forced_eos_token_id"] = settings["forced_eos_token_id"]
    settings = {name: value for name, value in settings.items() if name not in unapplied}
    _convert_length_settings(settings, files, has_encoder)

    keywords = {
        setting.keyword: settings[name]
        for name, setting in active_settings.items()
        if name in settings and settings[name] != setting.neutral_value
    }
    if settings.get("suppress_tokens"):
        keywords["logit_bias"] = {str(token_id): -math.inf for token_id in settings["suppress_tokens"]}
    if banned_sequences := _list_banned_sequences(settings):
        bans = [[sequence, -math.inf] for sequence in banned_sequences]
        keywords["sequence_bias"] = [*keywords.get("sequence_bias", []), *bans]
    return keywords, unapplied


def _read_settings(files: zoo.Files) -> Table:
    settings = files.read_json("generation_config.json")
    if not settings:  # older models have their generation settings in config.json, beside the architecture's
        known_names = {
            *GENERAL_SETTINGS,
            *SAMPLING_SETTINGS,
            *BEAM_SETTINGS,
            *CONVERTED_SETTINGS,
            *UNSUPPORTED_SETTINGS,
        }
        model_config = files.read_json("config.json")
        settings = {name: value for name, value in model_config.items() if name in known_names | TOKENIZER_SETTINGS}
    return {name: value for name, value in settings.items() if value is not None}


def is_handled(name: str) -> bool:
    """Return whether the setting `name` is converted, read by the tokenizer, or without effect on the tokens."""
    tables = (GENERAL_SETTINGS, SAMPLING_SETTINGS, BEAM_SETTINGS, CONVERTED_SETTINGS, TOKENIZER_SETTINGS)
    return any(name in table for table in tables) or name.startswith(HARMLESS_PREFIXES)


def _convert_length_settings(settings: Table, files: zoo.Files, has_encoder: bool) -> None:
    """Apply transformers' precedence between `max_length` and `max_new_tokens`, and their minimums, in place."""
    for bound in ("min", "max"):
        total_name, new_name = f"{bound}_length", f"{bound}_new_tokens"
        if new_name in settings:
            settings.pop(total_name, None)
        elif has_encoder and settings.get(total_name):
            settings[new_name] = settings.pop(total_name) - 1  # the decoder's prompt is its start token
    if "max_length" in settings:
        model_config = files.read_json("config.json")
        context_length = next((model_config[key] for key in CONTEXT_LENGTH_KEYS if model_config.get(key)), math.inf)
        is_library_default = settings["max_length"] == DEFAULT_MAX_LENGTH and not files.find_file(
            "generation_config.json"
        )
        if is_library_default or settings["max_length"] >= context_length:  # the context is a limit anyway
            del settings["max_length"]


def _list_banned_sequences(settings: Table) -> list[list[int]]:
    """Return `bad_words_ids` without single EOS tokens, which transformers never bans."""
    eos_ids = settings.get("eos_token_id", [])
    eos_sequences = [[token_id] for token_id in (eos_ids if isinstance(eos_ids, list) else [eos_ids])]
    return [sequence for sequence in settings.get("bad_words_ids", []) if sequence not in eos_sequences]


def _convert_keywords(model: zoo.Model) -> tuple[Table, list[str]]:
    """Return transformers' settings for the model's generation defaults, and the keywords that have none."""
    keywords = {name: value for name, value in model.variant.generation.items() if value is not False}
    settings = {
        name: keywords.pop(setting.keyword)
        for name, setting in (GENERAL_SETTINGS | SAMPLING_SETTINGS | BEAM_SETTINGS).items()
        if setting.keyword in keywords
    }
    sampler = keywords.pop("sampler") if keywords.get("sampler") in ("greedy", "sample", "beam") else None
    is_greedy = settings.get("temperature") == 0 or sampler == "greedy"
    if is_greedy or settings.get("num_beams", 1) > 1:
        settings = {name: value for name, value in settings.items() if name not in SAMPLING_SETTINGS}
    elif sampler == "sample" or settings.keys() & SAMPLING_SETTINGS:
        settings = {"do_sample": True, "top_k": 0} | settings
    if "temperature" in settings:
        settings["temperature"] = float(settings["temperature"])
    for name in ("forced_bos_token_id", "forced_eos_token_id"):
        if isinstance(settings.get(name), str):
            settings[name] = model.tokenizer.encode_piece(settings[name])[0]

    settings |= _convert_biases(keywords.pop("logit_bias", {}), settings.pop("sequence_bias", []))
    eos_ids = [] if keywords.pop("ignore_end", False) else list(model.tokenizer.end_ids)
    eos_ids = list(dict.fromkeys([*eos_ids, *keywords.pop("stop_tokens", [])]))
    settings["eos_token_id"] = eos_ids[0] if len(eos_ids) == 1 else eos_ids or None
    return settings, list(keywords)


def _convert_biases(logit_bias: dict[Any, float], sequence_bias: list[Any]) -> Table:
    """Return the settings for both kinds of bias. JSON has no infinity, so bans have settings of their own."""
    token_biases = [([int(token_id)], bias) for token_id, bias in logit_bias.items()]
    all_biases = [*token_biases, *sequence_bias]
    settings = {
        "suppress_tokens": [sequence[0] for sequence, bias in token_biases if bias == -math.inf],
        "bad_words_ids": [list(sequence) for sequence, bias in sequence_bias if bias == -math.inf],
        "sequence_bias": [[list(sequence), float(bias)] for sequence, bias in all_biases if bias != -math.inf],
    }
    return {name: value for name, value in settings.items() if value}
