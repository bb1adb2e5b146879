"""gpt-zoo: GPT models from interchangeable parts.

These are the public names. Each is imported on first use, and torch with it.
"""

lazy import zoo.testing as testing
lazy from zoo.ablation.ablate import ablate
lazy from zoo.checkpoint.load_plan import LoadReport
lazy from zoo.checkpoint.push import push
lazy from zoo.checkpoint.repository import Files
lazy from zoo.checkpoint.writer import save
lazy from zoo.compression.comparison import ComparisonMetrics, compare
lazy from zoo.compression.distill import distill
lazy from zoo.compression.prune import prune
lazy from zoo.compression.quantize import quantize
lazy from zoo.config.generation_keywords import GenerationOptions
lazy from zoo.config.schema import schema
lazy from zoo.config.training_options import TrainingKeywords, TrainingOptions
lazy from zoo.config.variant import Variant
lazy from zoo.data.rows import Row
lazy from zoo.data.sources import Data
lazy from zoo.errors import ZooError
lazy from zoo.evaluation.bench import bench
lazy from zoo.evaluation.evaluate import evaluate
lazy from zoo.evaluation.likelihood import likelihoods
lazy from zoo.generation.chat import Chat
lazy from zoo.generation.chat_config import ChatOptions
lazy from zoo.generation.completion import Completion, Logprob
lazy from zoo.generation.engine import Engine, Stream
lazy from zoo.generation.response_parser import Delta
lazy from zoo.inspection.costs import costs
lazy from zoo.inspection.diagram import render_diagram
lazy from zoo.inspection.tracing import Trace, trace
lazy from zoo.interfaces.compression import Pruner, Quantizer
lazy from zoo.interfaces.constraint import Constraint
lazy from zoo.interfaces.decoding import Draft, Drafter, Guard, Hypothesis, Processor, Sampler, Search
lazy from zoo.interfaces.formats import Exporter, Family, Stored
lazy from zoo.interfaces.importer import ImportedCheckpoint, Importer
lazy from zoo.interfaces.init import Init
lazy from zoo.interfaces.modules import (
    Activation,
    Attention,
    Block,
    Embedding,
    FeedForward,
    Head,
    LayerInputs,
    Norm,
    Part,
    Position,
    Stack,
)
lazy from zoo.interfaces.tokenizer import Tokenizer
lazy from zoo.interfaces.tool_parser import Tool, ToolCall, ToolParser
lazy from zoo.interfaces.training import Batch, Logger, Optimizer, Schedule, Task, Trainer
lazy from zoo.model.chunked_loss import sum_over_logits
lazy from zoo.model.context import Context
lazy from zoo.pretrained.export import export
lazy from zoo.pretrained.loading import build, load, outline
lazy from zoo.pretrained.model import Model
lazy from zoo.pretrained.rebuild import rebuild
lazy from zoo.quantization.packed import Packed
lazy from zoo.registry.hooks import PLUGIN_API, hookimpl
lazy from zoo.registry.registry import Registry
lazy from zoo.registry.signature import Factory, Location
lazy from zoo.reports.run_report import report
lazy from zoo.reports.trace_report import InspectionPage, inspect
lazy from zoo.scaffold import new_plugin
lazy from zoo.serving.serve import serve, server_app
lazy from zoo.training.loop import DivergenceError
lazy from zoo.training.train import TrainingResult, train
lazy from zoo.training.trainer_factory import load_trainer

__all__ = [
    "PLUGIN_API",
    "Activation",
    "Attention",
    "Batch",
    "Block",
    "Chat",
    "ChatOptions",
    "ComparisonMetrics",
    "Completion",
    "Constraint",
    "Context",
    "Data",
    "Delta",
    "DivergenceError",
    "Draft",
    "Drafter",
    "Embedding",
    "Engine",
    "Exporter",
    "Factory",
    "Family",
    "FeedForward",
    "Files",
    "GenerationOptions",
    "Guard",
    "Head",
    "Hypothesis",
    "ImportedCheckpoint",
    "Importer",
    "Init",
    "InspectionPage",
    "LayerInputs",
    "LoadReport",
    "Location",
    "Logger",
    "Logprob",
    "Model",
    "Norm",
    "Optimizer",
    "Packed",
    "Part",
    "Position",
    "Processor",
    "Pruner",
    "Quantizer",
    "Registry",
    "Row",
    "Sampler",
    "Schedule",
    "Search",
    "Stack",
    "Stored",
    "Stream",
    "Task",
    "Tokenizer",
    "Tool",
    "ToolCall",
    "ToolParser",
    "Trace",
    "Trainer",
    "TrainingKeywords",
    "TrainingOptions",
    "TrainingResult",
    "Variant",
    "ZooError",
    "ablate",
    "bench",
    "build",
    "compare",
    "costs",
    "distill",
    "evaluate",
    "export",
    "hookimpl",
    "inspect",
    "likelihoods",
    "load",
    "load_trainer",
    "new_plugin",
    "outline",
    "prune",
    "push",
    "quantize",
    "rebuild",
    "render_diagram",
    "report",
    "save",
    "schema",
    "serve",
    "server_app",
    "sum_over_logits",
    "testing",
    "trace",
    "train",
]
