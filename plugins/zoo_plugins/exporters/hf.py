"""Export to the directory format of transformers."""

import logging
from pathlib import Path
from typing import Any

import zoo
from zoo.plugin_api import write_json, write_tensors
from zoo_plugins.exporters.architecture_match import find_matching_architecture
from zoo_plugins.exporters.vocabulary import build_portable_tokenizer
from zoo_plugins.families.generation import build_generation_config, list_unexported_keywords


class HubExporter(zoo.Exporter):
    """A directory that transformers opens, in a family that can express the model."""

    def write(self, model: zoo.Model, path: Path) -> None:
        match = find_matching_architecture(model, "transformers", model.registry.list_names("family"))
        tokenizer = build_portable_tokenizer(model) if model.tokenizer.reads_text else model.tokenizer
        token_ids = _collect_token_ids(model, tokenizer)
        dtype_name = str(model.dtype).removeprefix("torch.")

        path.mkdir()
        tokenizer.save(path)
        write_json(path / "config.json", match.config | token_ids | {"dtype": dtype_name})
        write_json(path / "generation_config.json", token_ids | build_generation_config(model))
        write_tensors(path, match.family.build_state_dict(match.tensors(model), match.outline))
        if keywords := list_unexported_keywords(model):
            logging.getLogger("zoo").warning(
                "generation_config.json cannot hold these defaults: %s.", ", ".join(keywords)
            )


def _collect_token_ids(model: zoo.Model, tokenizer: zoo.Tokenizer) -> dict[str, Any]:
    """Return the special token ids under their config keys. The EOS ids include the variant's `stop_tokens`."""
    if model.encoder is None:
        token_ids = {"bos_token_id": tokenizer.start_id, "pad_token_id": None}
    else:
        token_ids = {"decoder_start_token_id": tokenizer.start_id, "pad_token_id": tokenizer.start_id}
    stop_token_ids = model.variant.generation.get("stop_tokens") or ()
    end_ids = list(dict.fromkeys([*tokenizer.end_ids, *stop_token_ids]))
    eos_token_id = end_ids[0] if len(end_ids) == 1 else end_ids or None
    return token_ids | getattr(tokenizer, "ids", {}) | {"eos_token_id": eos_token_id}
