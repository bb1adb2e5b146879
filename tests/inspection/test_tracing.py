"""`Model.trace` and the notebook diagram."""

import pytest
import torch

import zoo
from support import SEQ2SEQ, assert_close, build_tiny_model, import_example, oracle


def test_trace_matches_transformers_hidden_states_and_attention(tmp_path):
    model = build_tiny_model()
    reference = oracle.open_model(zoo.export(model, tmp_path / "out"), attn_implementation="eager")
    trace = model.trace("abcde", top=2)
    expected = reference(torch.tensor([trace.token_ids]), output_hidden_states=True, output_attentions=True)
    assert_close(trace.residuals[0], expected.hidden_states[1][0])
    assert_close(trace.attention["decoder.1.attention.0"], expected.attentions[1][0])
    assert trace.tokens == list("abcde")
    _, top_probability = trace.predictions[-1][-1][0]
    assert top_probability == pytest.approx(expected.logits[0, -1].softmax(-1).max().item(), abs=1e-5)


@pytest.mark.parametrize(
    ("overrides", "pattern_count", "block_call_count"),
    [
        (SEQ2SEQ, 6, 2),
        ({"attention": "linear"}, 0, 2),
        ({"attention": "differential"}, 2, 2),
        ({"stack": "looped"}, 2, 4),
    ],
)
def test_trace_records_all_attention_parts_and_block_calls(overrides, pattern_count, block_call_count):
    plugins = [import_example("linear-attention"), import_example("differential-attention")]
    trace = build_tiny_model(plugins=plugins, **overrides).trace("abc")
    assert len(trace.attention) == pattern_count
    assert len(trace.predictions) == len(trace.residuals) == block_call_count
    for weights in trace.attention.values():
        assert_close(weights.sum(-1), torch.ones(weights.shape[:-1]))


def test_trace_escapes_the_bytes_of_an_incomplete_character():
    assert build_tiny_model().trace("a猫").tokens == ["a", r"\xe7", r"\x8c", r"\xab"]


def test_diagram_groups_equal_layers_and_escapes_names():
    build_tiny_model(n_layers=3, stack="unet", **{"layers.2.activation": "relu"}).save("<b>bold")
    html = zoo.load("./<b>bold")._repr_html_()
    for text in ("2 ×", "1 ×", "activation: relu", "stack: unet", "&lt;b&gt;"):
        assert text in html
    assert "<b>" not in html
