"""The cost of third-party parts that do not declare `supports_graph_capture`: python benchmarks/plugin_parts.py [JOB]

Each job decodes float32 gpt2 with some of its parts replaced by the equivalent ones below, beside the built-in parts.
"""

from functools import partial

import torch
import torch.nn.functional as F
from harness import measure_interleaved, print_ratio, run_selected_jobs, time_job
from torch import nn

import zoo

PROMPTS = [
    "The committee met on Tuesday to",
    "In the winter of 1947,",
    "A good recipe for bread",
    "She opened the door",
]
TOKEN_COUNT = 64
TARGET_RATIO = 0.85


class Activation(zoo.Activation):
    def forward(self, x):
        return F.gelu(x, approximate="tanh")


class Norm(zoo.Norm):
    def __init__(self, emb_dim):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(emb_dim))
        self.bias = nn.Parameter(torch.zeros(emb_dim))

    def forward(self, x):
        centered = x - x.mean(-1, keepdim=True)
        return self.weight * centered / (centered.square().mean(-1, keepdim=True) + 1e-5).sqrt() + self.bias


class Attention(zoo.Attention):
    stepwise = True

    def __init__(self, emb_dim, head_dim):
        super().__init__()
        self.head_dim = head_dim
        self.qkv = nn.Linear(emb_dim, 3 * emb_dim)
        self.out = nn.Linear(emb_dim, emb_dim)

    def forward(self, x, ctx):
        q, k, v = (tensor.unflatten(-1, (-1, self.head_dim)).transpose(1, 2) for tensor in self.qkv(x).chunk(3, -1))
        return self.out(ctx.attend(self, q, k, v).transpose(1, 2).reshape(x.shape))


class Block(zoo.Block):
    def __init__(self, norm, attention, feedforward):
        super().__init__()
        self.norms = nn.ModuleList([norm(), norm()])
        self.sublayers = nn.ModuleList([attention(), feedforward()])

    def forward(self, x, ctx):
        for norm, sublayer in zip(self.norms, self.sublayers, strict=True):
            x = x + sublayer(norm(x), ctx)
        return x


PARTS = {"activation": Activation, "norm": Norm, "attention": Attention, "block": Block}


def compare_with_builtin_parts(*kinds):
    models = {"plugin": zoo.load("gpt2", **{kind: PARTS[kind] for kind in kinds}), "built-in": zoo.load("gpt2")}
    texts = {}

    def time_decoding(model, draft, round_index):
        def generate_text():
            options = {"max_new_tokens": TOKEN_COUNT, "top_p": 0.95, "seed": 0, "ignore_end": True, "draft": draft}
            text = model.generate(PROMPTS[round_index], **options).text
            assert texts.setdefault(round_index, text) == text

        return time_job(TOKEN_COUNT, generate_text)

    for label, draft in (("plain", False), ("speculating", None)):
        speeds = measure_interleaved({name: partial(time_decoding, model, draft) for name, model in models.items()})
        print_ratio(f"{', '.join(kinds)}: {label}", speeds["plugin"], "built-in", speeds["built-in"], TARGET_RATIO)


if __name__ == "__main__":
    jobs = {kind: partial(compare_with_builtin_parts, kind) for kind in PARTS}
    run_selected_jobs(jobs | {"all": partial(compare_with_builtin_parts, *PARTS)})
