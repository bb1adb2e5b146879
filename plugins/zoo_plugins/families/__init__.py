"""The hub's model types, each written as a few tables. Families in other packages use these names too."""

from zoo_plugins.families.base import HubFamily
from zoo_plugins.families.layer_types import FULL, SLIDING, LayerType, LayerTypes
from zoo_plugins.families.layouts import ByHead, ByPart, Fused, Joined, Layout, TensorSite, Transposed
from zoo_plugins.families.multimodal import MultimodalFamily
from zoo_plugins.families.rope import Rope
from zoo_plugins.families.settings import ACTIVATIONS, HEADS, Converted, Nullable, OneOf, Rule, get_setting

__all__ = [
    "ACTIVATIONS",
    "FULL",
    "HEADS",
    "SLIDING",
    "ByHead",
    "ByPart",
    "Converted",
    "Fused",
    "HubFamily",
    "Joined",
    "LayerType",
    "LayerTypes",
    "Layout",
    "MultimodalFamily",
    "Nullable",
    "OneOf",
    "Rope",
    "Rule",
    "TensorSite",
    "Transposed",
    "get_setting",
]
