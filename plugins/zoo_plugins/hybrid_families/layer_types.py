"""Rules that select a different part for some layers, or for all of them."""

from zoo_plugins.families.layer_types import FULL, LayerType, LayerTypes, select_layers
from zoo_plugins.families.settings import Table

LINEAR = "linear_attention"
CONV = "conv"
LEGACY_TYPE_NAMES = {"mamba": LINEAR, "attention": FULL}


class MixerLayerTypes(LayerTypes):
    """Layer types of which `LINEAR` and `CONV` are mixers that apply no position part."""

    def list_types(self, config: Table) -> list[str]:
        if self.config_key and config[self.config_key] is not None:
            config = config | {self.config_key: [LEGACY_TYPE_NAMES.get(name, name) for name in config[self.config_key]]}
        return super().list_types(config)

    def read_keys(self, config: Table) -> Table:
        table = super().read_keys(config)
        names = self.list_types(config)
        if FULL not in names:  # No layer would apply the stack's position part, which assembly rejects.
            mixer_indices = [index for index, name in enumerate(names) if name in (LINEAR, CONV)]
            table |= select_layers(mixer_indices, {"position": "none"})
        return table


class UniformLayerTypes(LayerTypes):
    """Alternatives of which a config selects one for the whole model, such as a dense MLP or experts."""

    def read_keys(self, config: Table) -> Table:
        layer_type = self.types[self.derive_type(config, 0)]
        table = dict(layer_type.fixed)
        for rule in layer_type.list_rules():
            table |= rule.read_keys(config)
        return table


def create_leading_dense_types(count_key: str) -> LayerTypes:
    """Return the rule for a model with experts whose first `config[count_key]` layers have a gated MLP instead."""
    dense_layer = LayerType({"intermediate_size": ("feedforward.hidden_dim", None)}, {"feedforward": "gated"})
    return LayerTypes(
        {"sparse": LayerType(), "dense": dense_layer},
        lambda config, index: "dense" if index < config[count_key] else "sparse",
        config_key=None,
        write_types=lambda names: {count_key: names.count("dense")},
    )
