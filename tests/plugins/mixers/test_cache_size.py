"""What each mixer keeps for a sequence during decoding."""

import pytest

import zoo
from support import TINY

FLOAT32_BYTES = 4


def measure_cache_growth(attention):
    """Return the bytes that the cache of one layer needs for each further token."""
    sizes = []
    for context_length in (1024, 2048):
        overrides = {"n_layers": 1, "position": "none", "attention": attention, "context_length": context_length}
        sizes.append(zoo.costs(zoo.outline(**TINY | overrides)).memory["float32"]["cache"])
    return (sizes[1] - sizes[0]) / 1024


def test_latent_attention_caches_its_latent_once():
    head_dim = TINY["emb_dim"] // TINY["n_heads"]
    assert measure_cache_growth({"type": "mla", "latent_dim": 12}) == (12 + head_dim) * FLOAT32_BYTES


@pytest.mark.parametrize("mixer", ["short_conv", "gated_deltanet", "mamba2"])
def test_recurrent_state_does_not_grow(mixer):
    assert measure_cache_growth(mixer) == 0
