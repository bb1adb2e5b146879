"""The base class for multimodal checkpoints, of which only the text model is loaded."""

import re
from collections.abc import Mapping

import zoo
from zoo_plugins.families.base import HubFamily
from zoo_plugins.families.settings import Table

# These apply to the whole checkpoint, so the outer config has precedence over `text_config`.
OUTER_KEYS = ("tie_word_embeddings", "quantization_config", "is_causal")


class MultimodalFamily(zoo.Family):
    """Loads the model that `text_config` describes, and skips the other weights. It exports as that text model."""

    text_families: Mapping[str, type[HubFamily]]
    """The family for each `model_type` that `text_config` may have. The first is the default."""

    text_overrides: Table = {}
    """Values of `text_config` that the multimodal class in transformers replaces or ignores."""

    def __init__(self) -> None:
        self._select_text_family(next(iter(self.text_families)))
        self.example = {"text_config": dict(self.text_family.example)}

    def read_config(self, config: Table, files: zoo.Files | None) -> Table:
        text_config = config.get("text_config")
        if not isinstance(text_config, dict):
            raise zoo.ZooError(f"text_config must be a JSON object, got {text_config!r}.")
        if len(self.text_families) > 1:
            self._select_text_family(text_config.get("model_type", self.text_type))
        outer_values = {name: config[name] for name in OUTER_KEYS if name in config}
        return self.text_family.read_config(text_config | outer_values | self.text_overrides, files)

    def write_config(self, model: zoo.Model) -> Table:
        return {"text_config": {"model_type": self.text_type} | self.text_family.write_config(model)}

    def list_load_notes(self, config: Table, files: zoo.Files) -> list[str]:
        return self.text_family.list_load_notes(config["text_config"], files)

    def rename_tensor(self, name: str) -> str:
        name = re.sub(r"^language_model\.lm_head\.", "lm_head.", name)
        name = re.sub(r"^(model\.)?language_model\.(model\.)?", self.prefix, name)
        return self.text_family.rename_tensor(name)

    def stored(self, address: str, model: zoo.Model) -> zoo.Stored:
        return self.text_family.stored(address, model)

    def _select_text_family(self, text_type: str) -> None:
        if text_type not in list(self.text_families):
            known = ", ".join(self.text_families)
            raise zoo.ZooError(f'text_config.model_type is "{text_type}", which is not implemented. Known: {known}.')
        self.text_type = text_type
        self.text_family = self.text_families[text_type]()
        self.prefix = self.text_family.prefix
        self.optional = self.text_family.optional
        self.aliases = self.text_family.aliases
        self.export_types = list(self.text_families)
