"""Class-level declarations of parts."""

import pytest
from torch import nn

import zoo
from support import build_tiny_model, compute_logits


class CapturableActivation(zoo.Activation):
    supports_graph_capture = True

    def forward(self, x):
        return x * self.get_factor()

    def get_factor(self):
        return 2


class ForwardMixin:
    def forward(self, x):
        return x


@pytest.mark.parametrize(
    ("mixins", "members", "expected"),
    [
        ((), {"__init__": lambda self: None, "init_weights": lambda self: None}, True),
        ((), {"forward": lambda self, x: x}, False),
        ((), {"get_factor": lambda self: 3}, False),
        ((ForwardMixin,), {}, False),
        ((), {"forward": lambda self, x: x, "supports_graph_capture": True}, True),
    ],
    ids=["constructor", "forward", "helper", "mixin", "redeclared"],
)
def test_graph_capture_support_is_inherited_only_with_the_same_forward_code(mixins, members, expected):
    subclass = type("Subclass", (*mixins, CapturableActivation), members)
    assert subclass.supports_graph_capture is expected
    assert type("Descendant", (subclass,), {}).supports_graph_capture is expected


def test_embedding_that_is_not_stepwise_disables_the_kv_cache():
    class BigramEmbedding(zoo.Embedding, nn.Embedding):
        stepwise = False

        def __init__(self, vocab_size, emb_dim):
            super().__init__(vocab_size, emb_dim)

        def forward(self, ids):
            return super().forward(ids).cumsum(1)

    model = build_tiny_model(embedding=BigramEmbedding, head="linear")
    token_ids = [1, 2, 3]
    for _ in range(8):
        token_ids.append(compute_logits(model, token_ids)[0, -1].argmax().item())
    completion = model.generate_batch([[1, 2, 3]], max_new_tokens=8, ignore_end=True)[0]
    assert list(completion.token_ids) == token_ids[3:]
