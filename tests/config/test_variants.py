import json
import tomllib
from pathlib import Path

import jsonschema
import pytest

import zoo
from support import ROOT, raises_zoo_error, run_cli

BASE = '[variants.mine]\nextends = "gpt-tiny"\n'


def resolve_registry_text(text, name="mine", **overrides):
    Path("mine.toml").write_text(text)
    return zoo.outline(name, registry="mine.toml", **overrides).variant


def list_layers_without_bias(variant):
    return [index for index, layer in enumerate(variant.stacks["decoder"].layers) if not layer["bias"]]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('norm = "rms_norm"', 'mine.toml: variants.mine.norm: no norm is called "rms_norm". Did you mean "rmsnorm"'),
        ("n_head = 2", 'variants.mine.n_head: unknown key. Did you mean "n_heads"'),
        ("n_heads = true", "n_heads: must be a valid integer, but is true"),
        ("n_heads = 5", "emb_dim 128 is not divisible by n_heads 5"),
        ("n_layers = 10000000", "n_layers: must be less than or equal to 1024"),
        ("norm = { epsilon = 1 }", 'norm.epsilon: the norm "layernorm" has no option "epsilon"'),
        ('norm = { eps = "small" }', "norm.eps: must be a valid number"),
        ('norm = "os:system"', "no norm is called"),
        ("layers.7.bias = false", "there is no layer 7"),
        ("layers.first.bias = false", "name layers as"),
        ('layers."::0".bias = false', "the step of a slice must not be 0"),
        ('layers."3-1".bias = false', "a range of layers must ascend"),
        ('layers.0.stack = "unet"', "a layer cannot set stack"),
        ("layer_inputs.width = 4", "no layer_inputs is named"),
        ("layers.0.emb_dim = 8", "a layer cannot set emb_dim"),
        ("keep_layers = [0, 4]", "there is no layer 4"),
        ("weights = true", "must be a hub id, a path, or false"),
        ("generation.top_p = 2", "variants.mine.generation: top_p"),
        ("= 3", "mine.toml is not valid TOML.*line 3"),
    ],
)
def test_error_names_the_file_the_key_and_the_cause(text, message):
    with raises_zoo_error(message):
        resolve_registry_text(BASE + text)


def test_cyclic_extends_is_rejected():
    with raises_zoo_error("mine → other → mine"):
        resolve_registry_text('variants.mine.extends = "other"\nvariants.other.extends = "mine"')


def test_layer_overrides_stack_and_stack_overrides_variant():
    text = 'n_heads = 2\nencoder.n_heads = 4\nencoder.layers."0-1".n_heads = 8\ndecoder.block = "pre_ln_cross"'
    stacks = resolve_registry_text(BASE + text).stacks
    assert [[layer["n_heads"] for layer in stack.layers] for stack in stacks.values()] == [[8, 8, 4, 4], [2] * 4]


@pytest.mark.parametrize(
    ("selection", "expected"),
    [
        ("3::4", [3, 7]),
        (":2", [0, 1]),
        ("-2:", [7, 8]),
        ("1:-1:3", [1, 4, 7]),
        ("0, 6-7, 3:5", [0, 3, 4, 6, 7]),
        ("9:", []),
    ],
)
def test_layer_slice_follows_python(selection, expected):
    variant = resolve_registry_text(BASE + f'n_layers = 9\nlayers."{selection}".bias = false')
    assert list_layers_without_bias(variant) == expected


@pytest.mark.parametrize(
    ("overrides", "expected"), [({"n_layers": 6}, [1, 3, 5]), ({"keep_layers": [1, 2, 3]}, [0, 2])]
)
def test_inherited_layer_slice_follows_a_change_of_depth(overrides, expected):
    variant = resolve_registry_text(BASE + 'layers."1::2".bias = false', **overrides)
    assert list_layers_without_bias(variant) == expected


def test_false_removes_inherited_layer_inputs():
    text = BASE + 'layer_inputs = "per_layer_embedding"'
    assert resolve_registry_text(text)["layer_inputs"].name == "per_layer_embedding"
    assert resolve_registry_text(text, layer_inputs=False)["layer_inputs"] is None


def test_table_round_trips_layer_inputs_that_only_the_encoder_has():
    text = BASE + 'encoder.layer_inputs = "per_layer_embedding"\ndecoder.block = "pre_ln_cross"'
    variant = resolve_registry_text(text)
    assert zoo.outline(**variant.to_table()).variant.stacks == variant.stacks


def test_options_are_inherited_until_another_type_is_named():
    text = BASE + "norm = { eps = 0.5 }"
    norms = [resolve_registry_text(text, norm=norm)["norm"] for norm in ("layernorm", "rmsnorm", {"eps": 0.25})]
    assert [str(norm) for norm in norms] == ["layernorm(eps=0.5)", "rmsnorm(eps=1e-05)", "layernorm(eps=0.25)"]


def test_sizes_and_default_parts_define_a_model():
    sizes = {"vocab_size": 50257, "context_length": 1024, "emb_dim": 768, "n_heads": 12, "n_layers": 12}
    assert zoo.outline(**sizes, drop_rate=0.1).variant.stacks == zoo.outline("gpt2").variant.stacks


def test_later_registry_file_overrides_earlier_with_a_warning(monkeypatch, caplog):
    for depth, name in enumerate(["registry.toml", "env.toml", "flag.toml"], 1):
        Path(name).write_text(f'[variants.gpt-tiny]\nextends = "gpt-tiny"\nn_layers = {depth}')
    assert zoo.outline("gpt-tiny").variant["n_layers"] == 1
    monkeypatch.setenv("ZOO_REGISTRY", "env.toml")
    assert zoo.outline("gpt-tiny").variant["n_layers"] == 2
    shown = json.loads(run_cli("show", "gpt-tiny", "--registry", "flag.toml", "--json").stdout)
    assert (shown["variant"]["n_layers"], shown["origins"]["n_layers"]) == (3, "gpt-tiny (flag.toml)")
    assert "hides the built-in" in caplog.text


def test_bom_and_crlf_do_not_change_the_variant():
    Path("windows.toml").write_bytes(b"\xef\xbb\xbf" + (BASE + "\nn_layers = 1\n").replace("\n", "\r\n").encode())
    assert zoo.outline("mine", registry="windows.toml").variant == resolve_registry_text(BASE + "n_layers = 1")


def test_relative_path_starts_at_its_registry_file():
    zoo.build("gpt-tiny", n_layers=1).save("nested/saved")
    Path("nested/registry.toml").write_text('variants.mine.weights = "saved"')
    assert zoo.load("mine", registry="nested/registry.toml").variant["n_layers"] == 1


def test_name_that_is_also_a_directory_is_rejected():
    Path("gpt2").mkdir()
    with raises_zoo_error(r"both a variant and a directory. Write \./gpt2"):
        zoo.load("gpt2")


def test_schema_accepts_the_registries_and_rejects_invalid_keys():
    validator = jsonschema.Draft202012Validator(json.loads(run_cli("schema").stdout))
    for path in (ROOT / "registry.toml", ROOT / "examples" / "registry.toml"):
        validator.validate(tomllib.loads(path.read_text()))
    for invalid_line in ('norm = "rms_norm"', "n_head = 2", "norm = { epsilon = 1 }", "layers.0.emb_dim = 8"):
        assert not validator.is_valid(tomllib.loads(BASE + invalid_line))
