"""A config's rotary settings, in both the `rope_parameters` spelling and the older `rope_scaling` one."""

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field

import zoo
from zoo_plugins.families.settings import NULL, Rule, Table, get_part_options

TRAINED_LENGTH = "original_max_position_embeddings"
FRACTION = "partial_rotary_factor"

# For each `rope_type` that is a `Scaling` of the part "rotary": its fields and their config keys.
SCALING_KEYS = {
    "linear": {},
    "llama3": {"trained_length": TRAINED_LENGTH, "slow_turns": "low_freq_factor", "fast_turns": "high_freq_factor"},
    "yarn": {
        "trained_length": TRAINED_LENGTH,
        "slow_turns": "beta_slow",
        "fast_turns": "beta_fast",
        "amplitude": "attention_factor",
    },
}
# For each `rope_type` that is a part of its own: the part's name, and its options with their config keys.
POSITION_PARTS = {
    "dynamic": ("rotary_dynamic", {"factor": "factor", "trained_length": TRAINED_LENGTH}),
    "proportional": ("rotary_proportional", {"factor": "factor", "proportion": FRACTION}),
    "longrope": (
        "longrope",
        {
            "trained_length": TRAINED_LENGTH,
            "short_factors": "short_factor",
            "long_factors": "long_factor",
            "amplitude": "attention_factor",
        },
    ),
}


@dataclass(frozen=True)
class Rope(Rule):
    """Converts between a config's rotary settings and the variant's `position`.

    Attributes:
        base: The family's default `rope_theta`.
        fraction: The default `partial_rotary_factor`, or None if the family always rotates whole heads.
        layout: The `layout` option of the position part.
        parameters: The family's `rope_parameters` when a config has none.
        layer_type: The entry to use, if `rope_parameters` has one for each layer type.
        base_key: The top-level key of the base in older configs.
        scaling_key: The top-level key of the scaling in older configs.
        fraction_key: The top-level key of the rotated fraction in older configs.
        rope_types: The values of `rope_type` that the family accepts.
    """

    base: float = 10000.0
    fraction: float | None = None
    layout: str = "halves"
    parameters: Table = field(default_factory=dict)
    layer_type: str | None = None
    base_key: str | None = "rope_theta"
    scaling_key: str | None = "rope_scaling"
    fraction_key: str = FRACTION
    rope_types: Sequence[str] = ("default", *SCALING_KEYS, *POSITION_PARTS)

    def get_defaults(self) -> Table:
        return {"rope_parameters": None}

    def get_parameters(self, config: Table) -> Table:
        """Return the config's settings in the form of `rope_parameters`, with defaults and without nulls."""
        parameters = config["rope_parameters"]
        legacy_scaling = config.get(self.scaling_key or "") or {}
        if self.layer_type:
            parameters = ((parameters or {}).get(self.layer_type) or self.parameters) | legacy_scaling
        else:
            parameters = legacy_scaling or (self.parameters if parameters is None else parameters)
        parameters = {name: value for name, value in parameters.items() if value is not None}
        if config.get(TRAINED_LENGTH) and not self.layer_type:
            parameters[TRAINED_LENGTH] = config[TRAINED_LENGTH]
        defaults = {
            "rope_type": parameters.get("type", "default"),
            "rope_theta": config.get(self.base_key or "") or self.base,
            FRACTION: config.get(self.fraction_key) or self.fraction or 1.0,
            TRAINED_LENGTH: config["max_position_embeddings"],
        }
        return defaults | parameters

    def read_keys(self, config: Table) -> Table:
        parameters = self.get_parameters(config)
        rope_type = parameters["rope_type"]
        if rope_type not in self.rope_types:
            known = ", ".join(self.rope_types)
            raise zoo.ZooError(f'the rotary scaling "{rope_type}" is not implemented. Known: {known}.')
        parameters = _complete_parameters(parameters, config["max_position_embeddings"])
        name, option_keys = POSITION_PARTS.get(rope_type, ("rotary", {}))
        options = {option: parameters[key] for option, key in option_keys.items()}
        options["base"] = float(parameters["rope_theta"])
        if self.layout != "halves":
            options["layout"] = self.layout
        if rope_type != "proportional":
            options["fraction"] = parameters[FRACTION]
            if self.fraction is None and parameters[FRACTION] != 1:
                raise zoo.ZooError(f"{FRACTION} is {parameters[FRACTION]}, which this model type does not implement.")
        if name == "rotary":
            options["scaling"] = self._read_scaling(parameters)
        return {"position": name} | {f"position.{option}": value for option, value in options.items()}

    def write_keys(self, model: zoo.Model, layer: int | None = None) -> Table:
        decoder = model.variant.stacks["decoder"]
        position = (decoder.settings if layer is None else decoder.layers[layer])["position"]
        options = position.options | get_part_options(model, position)
        if "base" not in options:
            return {}
        parameters = self.write_parameters(position.name, options)
        config = {}
        if parameters["rope_type"] == "dynamic":
            config["max_position_embeddings"] = parameters.pop(TRAINED_LENGTH)
        if self.layer_type:
            return config | {"rope_parameters": {self.layer_type: parameters}}
        # Readers that predate `rope_parameters` would silently use their defaults without the older keys.
        legacy_scaling = None if parameters["rope_type"] == "default" else parameters
        return config | {"rope_parameters": parameters, "rope_theta": options["base"], "rope_scaling": legacy_scaling}

    def write_parameters(self, position_name: str, options: Table) -> Table:
        """Return the `rope_parameters` for a position part's name and options."""
        parameters = {"rope_type": "default", "rope_theta": options["base"]}
        if self.fraction is not None:
            parameters[FRACTION] = options.get("fraction", 1.0)
        for rope_type, (name, option_keys) in POSITION_PARTS.items():
            if name == position_name:
                values = {key: options[option] for option, key in option_keys.items()}
                parameters |= {key: list(value) if isinstance(value, tuple) else value for key, value in values.items()}
                parameters["rope_type"] = rope_type
        if options.get("scaling"):
            scaling = asdict(options["scaling"])
            rope_type = scaling["method"].removesuffix("_continuous")
            parameters |= {key: scaling[name] for name, key in SCALING_KEYS[rope_type].items()}
            parameters |= {"rope_type": rope_type, "factor": scaling["factor"]}
            if rope_type != scaling["method"]:
                parameters["truncate"] = False
        return parameters

    def _read_scaling(self, parameters: Table) -> Table | str | None:
        rope_type = parameters["rope_type"]
        if rope_type == "default":
            return NULL if self.layer_type else None
        scaling = {name: parameters[key] for name, key in SCALING_KEYS[rope_type].items()}
        # transformers reads `truncate` only from the top level of `rope_parameters`.
        is_continuous = rope_type == "yarn" and not parameters.get("truncate", True) and not self.layer_type
        return scaling | {"method": "yarn_continuous" if is_continuous else rope_type, "factor": parameters["factor"]}


def _complete_parameters(parameters: Table, context_length: int) -> Table:
    """Add the values that transformers computes when `parameters` omit them."""
    factor = parameters.get("factor", context_length / parameters[TRAINED_LENGTH])
    log_factor = math.log(max(factor, 1))
    match parameters["rope_type"]:
        case "dynamic":
            return parameters | {TRAINED_LENGTH: context_length}
        case "proportional":
            return {"factor": 1.0} | parameters
        case "longrope":
            return {"attention_factor": math.sqrt(1 + log_factor / math.log(parameters[TRAINED_LENGTH]))} | parameters
        case "yarn":
            amplitude = 1 + 0.1 * log_factor
            if parameters.get("mscale") and parameters.get("mscale_all_dim"):
                amplitude = 1 + 0.1 * parameters["mscale"] * log_factor
                amplitude /= 1 + 0.1 * parameters["mscale_all_dim"] * log_factor
            return {"factor": factor, "beta_slow": 1, "beta_fast": 32, "attention_factor": amplitude} | parameters
    return parameters
