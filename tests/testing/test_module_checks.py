"""Each planted fault in a module fails exactly one check, whose message names the cause."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import zoo

NOISE_GENERATOR = torch.Generator()


class ManualAttention(zoo.Attention):
    """Correct attention that does not use ctx.attend. Each subclass plants one fault."""

    def __init__(self, emb_dim, layer):
        super().__init__()
        self.layer = layer
        self.qkv = nn.Linear(emb_dim, 3 * emb_dim)

    def forward(self, x, ctx):
        q, k, v = self.qkv(x).unflatten(-1, (3, 4, -1)).permute(2, 0, 3, 1, 4)
        q, k = self.apply_rotary(q, k, ctx)
        bias = ctx.position.bias(ctx.positions, ctx.positions)
        mask = torch.where(self.get_mask(ctx), 0.0 if bias is None else bias, -torch.inf).to(x.dtype)
        return F.scaled_dot_product_attention(q, k, v, mask).transpose(1, 2).flatten(2)

    def apply_rotary(self, q, k, ctx):
        return ctx.position.rotate(q, k, ctx.positions)

    def get_mask(self, ctx):
        return ctx.mask


class SeesNextToken(ManualAttention):
    def get_mask(self, ctx):
        return ctx.mask | F.pad(ctx.mask, (1, -1))


class SeesNextTokenInEveryFourthLayer(SeesNextToken):
    def get_mask(self, ctx):
        return super().get_mask(ctx) if self.layer % 4 == 3 else ctx.mask


class IgnoresMask(ManualAttention):
    def get_mask(self, ctx):
        return torch.ones_like(ctx.mask).tril()


class IgnoresRotary(ManualAttention):
    def apply_rotary(self, q, k, ctx):
        return q, k


class UnusedParameter(ManualAttention):
    def __init__(self, emb_dim, layer):
        super().__init__(emb_dim, layer)
        self.unused = nn.Parameter(torch.ones(1))


class StateMissesLastToken(zoo.Attention):
    stepwise = True
    applies = ("rotate",)

    def __init__(self, emb_dim):
        super().__init__()
        self.emb_dim = emb_dim

    def new_state(self, slots):
        return {"total": torch.zeros(slots, 1, self.emb_dim)}

    def forward(self, x, ctx):
        state = ctx.state(self)
        running_sum = state["total"] + ctx.mask_within[:, 0].float() @ x.float()
        state["total"] = state["total"] + x[:, :-1].sum(1, keepdim=True)
        return (running_sum / 10).to(x.dtype)


class ReducesOverTime(zoo.Norm):
    def forward(self, x):
        return x - x.mean(1, keepdim=True)


class ReducesOverBatch(zoo.Norm):
    def forward(self, x):
        return x - x.mean(0, keepdim=True) / 2


class UnsavedBuffer(zoo.Norm):
    def __init__(self, emb_dim):
        super().__init__()
        self.register_buffer("signs", torch.randn(emb_dim).sign(), persistent=False)

    def forward(self, x):
        return F.rms_norm(x, self.signs.shape) * self.signs


class StoresLastInput(zoo.Activation):
    def forward(self, x):
        self.last_input = x.detach()
        return x.relu()


class DropoutInEvalMode(zoo.Activation):
    def forward(self, x):
        return F.dropout(x, 0.5)


class ReturnsFloat32(zoo.Activation):
    def forward(self, x):
        return x.float().relu()


class RaisesIndexError(zoo.Activation):
    def forward(self, x):
        return x[1000]


class PrivateNoiseGenerator(zoo.Activation):
    def forward(self, x):
        if not self.training:
            return x.relu()
        mask = torch.rand(x.shape, generator=NOISE_GENERATOR) > 0.1
        return x.relu() * mask


class ValueBranchUnderGraphCapture(zoo.FeedForward):
    supports_graph_capture = True

    def forward(self, x, ctx):
        return x.relu() if ctx.positions.max() > 35 else x.tanh()


class StateCoversOnlyFourNewTokens(StateMissesLastToken):
    def forward(self, x, ctx):
        state = ctx.state(self)
        within_pass = ctx.mask_within[:, 0].float() @ x.float()
        running_sum = within_pass + F.pad(state["total"].expand(-1, 4, -1), (0, 0, 0, x.shape[1] - 4))
        state["total"] = state["total"] + x.sum(1, keepdim=True)
        return (running_sum / 10).to(x.dtype)


class ReadsDtypeFromParameters(zoo.FeedForward):
    def __init__(self, emb_dim):
        super().__init__()
        self.projection = nn.Linear(emb_dim, emb_dim, bias=False)

    def forward(self, x, ctx):
        return self.projection(x.to(next(self.parameters()).dtype))


class AssignsContextAttribute(zoo.FeedForward):
    def forward(self, x, ctx):
        ctx.previous_input = x
        return x.tanh()


class ConvolutionMixer(zoo.Attention):
    """Correct, although it ignores the position part: a convolution encodes order by itself."""

    stepwise = True

    def __init__(self, emb_dim):
        super().__init__()
        self.filters = nn.Parameter(torch.randn(emb_dim, 3))

    def forward(self, x, ctx):
        return ctx.causal_conv1d(self, x, self.filters)


@pytest.mark.parametrize("part", [ManualAttention, ConvolutionMixer])
def test_correct_attention_passes(part):
    zoo.testing.check_part("attention", part)


@pytest.mark.parametrize(
    ("kind", "part", "expected_message"),
    [
        ("attention", SeesNextToken, "does not see the future: .*looks ahead"),
        ("attention", SeesNextTokenInEveryFourthLayer, "does not see the future"),
        ("attention", IgnoresMask, "ignores padding.*the mask is ignored"),
        ("attention", IgnoresRotary, "applies the position part: It ignores rotary positions"),
        ("attention", UnusedParameter, "unused gets no gradient"),
        ("attention", StateMissesLastToken, "from a cache: .*4 tokens follow 7.*off by one"),
        ("norm", ReducesOverTime, "positions independently: .*over the time axis"),
        ("norm", ReducesOverBatch, "keeps rows independent"),
        ("norm", UnsavedBuffer, "saves and loads"),
        ("activation", StoresLastInput, "last_input: it keeps state on the module"),
        ("activation", DropoutInEvalMode, "is deterministic in eval mode"),
        ("activation", ReturnsFloat32, "runs in bfloat16: It returns torch.float32"),
        ("activation", RaisesIndexError, r"crashed at test_module_checks.py:\d+ with IndexError"),
        ("activation", PrivateNoiseGenerator, "same gradients under checkpointing: .*global generator"),
        ("feedforward", ValueBranchUnderGraphCapture, "graph capture promise: decoder.0.feedforward.0 declares"),
        ("attention", StateCoversOnlyFourNewTokens, "under speculation: .*any number of new tokens"),
        ("feedforward", ReadsDtypeFromParameters, "works after quantization: .*StopIteration"),
        ("feedforward", AssignsContextAttribute, "ctx.set_shared"),
    ],
)
def test_planted_fault_fails_exactly_one_check(kind, part, expected_message):
    with pytest.raises(zoo.testing.ContractError, match=expected_message) as error_info:
        zoo.testing.check_part(kind, part)
    assert len(str(error_info.value).splitlines()) == 1
