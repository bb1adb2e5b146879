"""Which checks apply to each kind of part, and which of them depend on others."""

from collections.abc import Callable

from zoo.interfaces.decoding import Search
from zoo.interfaces.modules import Attention, Part
from zoo.testing import (
    commands,
    compression,
    decoding,
    execution_modes,
    formats,
    importers,
    inits,
    modules,
    tokenizers,
    tool_parsers,
    training,
)
from zoo.testing.part_under_test import PartUnderTest

type CheckFunction = Callable[[PartUnderTest], None]

# The checks of every module kind, including a plugin's own. Each maps to its prerequisites: the earlier checks whose
# failure would make it fail too.
MODULE_CHECKS: dict[CheckFunction, list[CheckFunction]] = {
    modules.keeps_shape_and_dtype: [],
    modules.keeps_no_state_on_the_module: [modules.keeps_shape_and_dtype],
    modules.is_deterministic_in_eval_mode: [modules.keeps_no_state_on_the_module],
    modules.treats_positions_independently: [modules.is_deterministic_in_eval_mode],
    modules.does_not_see_the_future: [modules.is_deterministic_in_eval_mode, modules.treats_positions_independently],
    modules.keeps_rows_independent: [modules.is_deterministic_in_eval_mode, modules.treats_positions_independently],
    modules.ignores_padding_and_other_documents: [modules.does_not_see_the_future],
    modules.applies_the_position_part: [modules.is_deterministic_in_eval_mode],
    modules.gives_the_same_from_a_cache: [modules.ignores_padding_and_other_documents, modules.keeps_rows_independent],
    modules.gives_every_parameter_a_gradient: [modules.keeps_shape_and_dtype],
    modules.saves_and_loads: [modules.is_deterministic_in_eval_mode],
    modules.keeps_constructor_state_under_pretrained_weights: [modules.saves_and_loads],
    modules.runs_in_bfloat16: [modules.keeps_shape_and_dtype],
    execution_modes.gives_the_same_gradients_under_checkpointing: [modules.is_deterministic_in_eval_mode],
    execution_modes.keeps_its_graph_capture_promise: [modules.keeps_shape_and_dtype],
    execution_modes.gives_the_same_text_under_speculation: [
        modules.gives_the_same_from_a_cache,
        execution_modes.keeps_its_graph_capture_promise,
    ],
    execution_modes.works_after_quantization: [modules.is_deterministic_in_eval_mode],
}

CHECKS_BY_KIND: dict[str, list[CheckFunction]] = {
    "init": [inits.fills_weights_from_its_generator_alone],
    "tokenizer": [
        tokenizers.gives_ids_in_its_vocabulary,
        tokenizers.round_trips_if_lossless,
        tokenizers.streams_the_same_text,
        tokenizers.saves_and_loads,
    ],
    "sampler": [decoding.chooses_allowed_tokens_by_its_generator, decoding.gives_the_same_text_alone_and_in_a_batch],
    "processor": [
        decoding.returns_logits_that_depend_on_its_row_alone,
        decoding.gives_the_same_text_alone_and_in_a_batch,
    ],
    "guard": [decoding.finds_the_same_in_a_stream, decoding.gives_the_same_text_alone_and_in_a_batch],
    "drafter": [decoding.proposes_valid_tokens, decoding.leaves_the_text_unchanged],
    "tool_parser": [
        tool_parsers.returns_plain_text_as_content,
        tool_parsers.parses_a_formatted_call_at_any_split,
        tool_parsers.constrains_a_call_to_its_schema,
    ],
    "trainer": [training.sums_over_its_loss_terms],
    "optimizer": [training.keeps_its_state_in_tensors, training.lowers_the_loss],
    "schedule": [training.gives_a_multiplier_for_every_step, training.lowers_the_loss],
    "logger": [training.lowers_the_loss],
    "task": [training.gives_the_same_metrics_twice],
    "quantizer": [compression.changes_a_copy_that_saves_and_loads],
    "pruner": [compression.changes_a_copy_that_saves_and_loads],
    "family": [formats.reads_back_what_it_writes],
    "exporter": [formats.writes_and_leaves_the_model_unchanged],
    "importer": [importers.rejects_a_damaged_file],
    "command": [commands.has_help],
}

# An end-to-end check runs the part through the library, and so fails whenever a direct check of the part does.
PREREQUISITES: dict[CheckFunction, list[CheckFunction]] = MODULE_CHECKS | {
    tokenizers.round_trips_if_lossless: [tokenizers.gives_ids_in_its_vocabulary],
    tokenizers.streams_the_same_text: [tokenizers.gives_ids_in_its_vocabulary],
    decoding.gives_the_same_text_alone_and_in_a_batch: [
        decoding.chooses_allowed_tokens_by_its_generator,
        decoding.returns_logits_that_depend_on_its_row_alone,
        decoding.finds_the_same_in_a_stream,
    ],
    decoding.leaves_the_text_unchanged: [decoding.proposes_valid_tokens],
    training.lowers_the_loss: [training.keeps_its_state_in_tensors, training.gives_a_multiplier_for_every_step],
}


def _must_apply_position(part_class: type) -> bool:
    """Return whether this is self-attention. A recurrent mixer encodes order without the position part."""
    if not issubclass(part_class, Attention) or part_class.reads_encoder:
        return False
    return bool(part_class.applies) and part_class.new_state is Part.new_state


# The checks that apply only to some classes of a kind.
CONDITIONS: dict[CheckFunction, Callable[[type], bool]] = {
    modules.treats_positions_independently: lambda part_class: issubclass(part_class, modules.POSITION_WISE_CLASSES),
    modules.applies_the_position_part: _must_apply_position,
    decoding.chooses_allowed_tokens_by_its_generator: lambda part_class: not issubclass(part_class, Search),
}

# These compare a model that has the part with one that does not.
SINGLE_PART_CHECKS = (modules.applies_the_position_part, modules.keeps_constructor_state_under_pretrained_weights)


def list_checks(part: PartUnderTest) -> list[CheckFunction]:
    """Return the check functions that apply to `part`. This is the default contract of every kind."""
    return _list_check_functions(part.kind, part.part_class)


def list_variant_checks() -> list[CheckFunction]:
    """Return the check functions that apply to all the modules of a variant together."""
    return [function for function in MODULE_CHECKS if function not in SINGLE_PART_CHECKS]


def list_check_names(kind: str, base_class: type) -> list[str]:
    """Return the names, as `zoo check` prints them, of the checks for a direct subclass of a kind's `base_class`."""
    return [format_check_name(function) for function in _list_check_functions(kind, base_class)]


def list_prerequisites(function: CheckFunction) -> tuple[str, ...]:
    """Return the names of the checks that must pass before `function` can tell anything new."""
    return tuple(format_check_name(prerequisite) for prerequisite in PREREQUISITES.get(function, ()))


def format_check_name(function: CheckFunction) -> str:
    """Return the name that `zoo check` prints for `function`."""
    return function.__name__.replace("_", " ")


def _list_check_functions(kind: str, part_class: type) -> list[CheckFunction]:
    functions = CHECKS_BY_KIND.get(kind, MODULE_CHECKS)
    return [function for function in functions if function not in CONDITIONS or CONDITIONS[function](part_class)]
