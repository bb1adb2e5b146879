"""Reference decoding in plain PyTorch, and access to a model's captured graphs."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode

import zoo
from support import SEQ2SEQ, assert_close, build_tiny_model, compute_logits, import_example
from zoo.acceleration.graph_cache import get_graph_cache
from zoo.generation.cache_view import BatchCacheView
from zoo.generation.kv_cache import KVCache
from zoo.model.context import Context
from zoo.testing.part_under_test import PartUnderTest
from zoo_plugins.layers.attentions import MultiHeadAttention

SAMPLED = {"max_new_tokens": 24, "logprobs": 0, "temperature": 1.0, "seed": 0}
LLAMA_PARTS = {
    "position": "rotary",
    "norm": "rmsnorm",
    "feedforward": "gated",
    "activation": "silu",
    "attention.n_kv_heads": 2,
}


MODULE_KINDS = (
    "embedding",
    "layer_inputs",
    "position",
    "norm",
    "activation",
    "attention",
    "feedforward",
    "block",
    "stack",
    "head",
)
BUILTIN_PARTS = [
    f"{entry.kind}:{entry.name}"
    for entry in zoo.Registry().entries
    if entry.kind in MODULE_KINDS and entry.import_part().__module__.startswith("zoo_plugins.")
]
CACHE_KINDS = ["cached", "recurrent", "mixed", "uncached", "seq2seq"]
PROMPTS = ["a", "one two one two one", "one two one two, and a good deal more", "é🙂", "one"]


class UncachedAttention(MultiHeadAttention):
    stepwise = False


def build_model_with_part(part):
    """Return a tiny model that contains one of `BUILTIN_PARTS`."""
    if part == "layer_inputs:per_layer_embedding":  # Only this block reads it.
        return build_tiny_model(layer_inputs="per_layer_embedding", block="per_layer")
    return PartUnderTest(zoo.Registry(), *part.split(":")).build_model()


def build_model_with_cache_kind(cache_kind):
    """Return a tiny model with dropout, whose decoding state is one of `CACHE_KINDS`."""
    overrides = {
        "cached": {"position": "rotary", "attention.window": 9},
        "recurrent": {"attention": "linear"},
        "mixed": {"layers.0.attention": "linear"},
        "uncached": {"attention": UncachedAttention},
        "seq2seq": SEQ2SEQ,
    }
    return build_tiny_model(plugins=[import_example("linear-attention")], drop_rate=0.3, **overrides[cache_kind])


def record_pass_sizes(model):
    """Return a list that receives the number of tokens in each forward pass."""
    token_counts = []
    model.embedding.register_forward_pre_hook(lambda module, inputs: token_counts.append(inputs[0].numel()))
    return token_counts


class PlainPyTorchMode(TorchDispatchMode):
    """Passes every operator through. The kernels stand aside for any dispatch mode."""

    @classmethod
    def _should_skip_dynamo(cls):
        return False

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        return func(*args, **kwargs or {})


class PlainDecoder:
    """Decodes one sequence with a KV cache, and without the engine, graphs or kernels."""

    def __init__(self, model, prompt_ids):
        self.model = model
        self.token_ids = list(prompt_ids)
        self._cache = KVCache(model.device)
        self._cached_length = 0

    def compute_next_logits(self):
        ids = torch.tensor([self.token_ids[self._cached_length :]])
        positions = torch.arange(self._cached_length, len(self.token_ids))[None]
        view = BatchCacheView(self._cache, [0], [self._cached_length], [ids.shape[1]])
        self._cached_length = len(self.token_ids)
        training_modules = [module for module in self.model.modules() if module.training]
        self.model.eval()
        with torch.no_grad(), PlainPyTorchMode():
            logits = self.model.head(self.model.run_decoder(Context(positions, cache=view, input_ids=ids)))
        for module in training_modules:
            module.training = True
        return logits[0, -1]


def compute_uncached_logits(model, prompt, output_ids):
    """Return the logits before each output token and after the last, from one forward pass without a cache."""
    prompt_ids = list(prompt.encode())
    if model.encoder is not None:
        return compute_logits(model, [model.tokenizer.start_id, *output_ids], source=torch.tensor([prompt_ids]))[0]
    return compute_logits(model, prompt_ids + output_ids)[0, len(prompt_ids) - 1 :]


def assert_matches_uncached_pass(model, prompt="ab", atol=2e-3, **options):
    """Sample a completion, and check its log-probabilities against one forward pass without a cache."""
    completion = model.generate(prompt, **SAMPLED | options)
    logprobs = compute_uncached_logits(model, prompt, completion.token_ids).log_softmax(-1)
    expected = logprobs[range(len(completion.token_ids)), completion.token_ids]
    assert_close(torch.tensor([entry.logprob for entry in completion.logprobs]), expected, atol)
    return completion


def list_step_graphs(model):
    """Return the graphs of whole decode steps. None stands for a step that could not be captured."""
    return [entry.graph for key, entry in get_graph_cache(model).graphs.entries.items() if key[1] == ()]


def create_random_logits(vocab_size, row_count=24):
    """Return rows from flat to peaked, in which up to 95% of the tokens are banned."""
    logits = torch.randn(row_count, vocab_size) * torch.logspace(-2, 1, row_count)[:, None]
    is_banned = torch.rand(row_count, vocab_size) < torch.rand(row_count, 1) * 0.95
    is_banned[:, -1] = False
    return logits.masked_fill(is_banned, -torch.inf)
