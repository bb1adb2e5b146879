"""Lower-level functions and classes that only plugin authors need. Each is imported on first use."""

lazy from zoo.acceleration.draft_weights import Int8DraftWeights
lazy from zoo.acceleration.module_selection import call_selected_modules
lazy from zoo.acceleration.python_call import graph_break
lazy from zoo.checkpoint.tensors import write_tensors
lazy from zoo.checkpoint.transforms import dequantize_model
lazy from zoo.data.examples import ExampleEncoder, encode_context_continuation, get_bos_ids
lazy from zoo.data.lists import iterate_list_items
lazy from zoo.data.records import Conversation, Pair, parse_preference, parse_record
lazy from zoo.errors import import_optional
lazy from zoo.evaluation.losses import (
    compute_cross_entropy,
    compute_next_token_loss,
    compute_total_loss,
    select_loss_positions,
)
lazy from zoo.filesystem import write_json
lazy from zoo.generation.model_runner import ModelRunner
lazy from zoo.generation.sequence_input import SequenceInput
lazy from zoo.interfaces.decoding import BatchedProcessor, BatchedSampler
lazy from zoo.interfaces.formats import Fragment
lazy from zoo.interfaces.lark_grammar import LarkGrammar
lazy from zoo.interfaces.marker_tool_parser import MarkerToolParser
lazy from zoo.interfaces.tool_parser import GrammarOptions, ParseSteps, Read
lazy from zoo.kernels.sampling import apply_top_p, sample_gumbel, select_argmax
lazy from zoo.model.addresses import iterate_addressed_modules
lazy from zoo.model.calibration_hooks import collect_layer_inputs
lazy from zoo.training.parallel import distribute_like, gather_full_tensor
lazy from zoo.training.sizing import has_fast_bfloat16

__all__ = [
    "BatchedProcessor",
    "BatchedSampler",
    "Conversation",
    "ExampleEncoder",
    "Fragment",
    "GrammarOptions",
    "Int8DraftWeights",
    "LarkGrammar",
    "MarkerToolParser",
    "ModelRunner",
    "Pair",
    "ParseSteps",
    "Read",
    "SequenceInput",
    "apply_top_p",
    "call_selected_modules",
    "collect_layer_inputs",
    "compute_cross_entropy",
    "compute_next_token_loss",
    "compute_total_loss",
    "dequantize_model",
    "distribute_like",
    "encode_context_continuation",
    "gather_full_tensor",
    "get_bos_ids",
    "graph_break",
    "has_fast_bfloat16",
    "import_optional",
    "iterate_addressed_modules",
    "iterate_list_items",
    "parse_preference",
    "parse_record",
    "sample_gumbel",
    "select_argmax",
    "select_loss_positions",
    "write_json",
    "write_tensors",
]
