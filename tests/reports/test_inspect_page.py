"""The page of `zoo inspect`, in a browser."""

from pathlib import Path

import pytest

import zoo
from support import SEQ2SEQ, build_tiny_model, raises_zoo_error, run_cli


def read_percentages(locator):
    return [float(text.removesuffix("%") or 0) / 100 for text in locator.all_text_contents()]


def select_layer(page, label, address):
    page.select_option("#layer", label=label)
    page.wait_for_selector(f'#attention[data-address="{address}"]')


def test_selected_layer_head_and_token_show_the_traced_weights(open_page):
    model = build_tiny_model()
    text = "<b>猫</b>"
    page = open_page(zoo.inspect(model, text, "page.html"))
    pattern = model.trace(text).attention["decoder.1.attention.0"]

    select_layer(page, "1", "decoder.1.attention.0")
    page.locator("#heads button").nth(2).click()
    page.locator("#queries .token").nth(6).click()
    assert read_percentages(page.locator("#queries small")) == pytest.approx(pattern[2, 6].tolist(), abs=0.01)

    page.keyboard.press("ArrowLeft")
    assert read_percentages(page.locator("#queries small")) == pytest.approx(pattern[2, 5].tolist(), abs=0.01)
    assert r"\xab" in page.inner_text("#weights-title")
    assert "\ufffd" not in page.inner_text("body")
    assert page.locator("b").count() == 0


def test_lens_keeps_its_layer_column_in_view_and_shows_probabilities(open_page):
    model = build_tiny_model(context_length=256)
    text = "abcd" * 64
    page = open_page(zoo.inspect(model, text, "page.html"))
    page.locator("#lens td").last.click()
    expected = [probability for _, probability in model.trace(text).predictions[1][255]]
    assert read_percentages(page.locator("#lens .bar-row > :last-child")) == pytest.approx(expected, abs=1e-3)
    assert 0 <= page.locator("#lens th[scope=row]").last.bounding_box()["x"] < 100
    page.keyboard.press("ArrowUp")
    assert page.inner_text("#lens h3").startswith("Layer 0")


def test_cross_attention_is_shown_on_the_source_text(open_page):
    model = build_tiny_model(**SEQ2SEQ)
    page = open_page(zoo.inspect(model, "source", "page.html", target="to"))
    address = "decoder.0.cross_attention.0"
    select_layer(page, "decoder 0, cross-attention", address)
    expected = model.trace("source", target="to").attention[address][:, -1].mean(0).tolist()
    assert [text[0] for text in page.locator("#source .token").all_text_contents()] == list("source")
    assert read_percentages(page.locator("#source small")) == pytest.approx(expected, abs=0.01)


def test_set_shows_the_layer_where_two_variants_diverge(open_page):
    build_tiny_model(n_layers=3).save("saved")
    assert run_cli("inspect", "saved", "hello", "--set", "layers.1.activation=relu2").exit_code == 0
    page = open_page("inspect.html")
    assert "first differ at layer 1," in page.inner_text(".finding")
    values = [float(text) for text in page.locator("#divergence td").all_text_contents()]
    assert max(values[:5]) == 0 < max(values[5:10])
    page.locator("#divergence td").last.click()
    assert page.locator("#divergence .details h3").count() == 2


def test_page_works_inside_a_notebook_frame(page):
    Path("notebook.html").write_text(zoo.inspect(build_tiny_model(), 'a"b')._repr_html_(), encoding="utf-8")
    page.goto(Path("notebook.html").absolute().as_uri())
    assert "“b” attends most to" in page.frame_locator("iframe").locator("#weights-title:not(:empty)").inner_text()
    assert page.errors == []


def test_overlong_text_is_rejected():
    with raises_zoo_error("257 tokens"):
        zoo.inspect(build_tiny_model(context_length=512), "a" * 257)


def test_models_with_different_tokens_cannot_be_compared():
    with raises_zoo_error("tokenize the text differently"):
        zoo.inspect(build_tiny_model(), "a", compare=build_tiny_model(**SEQ2SEQ))
