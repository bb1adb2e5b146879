"""The playground in Chromium, at a desktop's and a phone's width."""

import json
import re
import time

import pytest
from playwright.sync_api import expect

from support import build_tiny_model
from support.chat_templates import WEATHER_TOOL
from support.scripted_chat import MINIMAL_TEMPLATE
from support.server import run_server, wait_until_metric

HTML_TEXT = "<img src=x onerror=alert(1)>"
DESKTOP_WIDTH = 1280
PHONE_WIDTH = 390
UNPRINTABLE_IDS = [*range(33), *range(127, 256)]


expect.set_options(timeout=15_000)


def limit_token_rate(logits, token_ids):
    """A tiny model would otherwise generate thousands of tokens while a test performs one action."""
    time.sleep(0.005)
    return logits


@pytest.fixture(scope="module")
def playground_client():
    models = {
        "<i>chatty": build_tiny_model(chat_template=MINIMAL_TEMPLATE, context_length=10**5, position="none"),
        "plain": build_tiny_model(context_length=40),
    }
    for model in models.values():  # These ids get the logit 0, so that they are not among the top alternatives.
        model.tensors()["embedding.weight"].data[UNPRINTABLE_IDS] = 0
    logit_bias = {str(token_id): -100 for token_id in UNPRINTABLE_IDS}
    with run_server(models, logit_bias=logit_bias, processors=[limit_token_rate]) as client:
        yield client


@pytest.fixture
def open_playground(page):
    """Return a function that opens a playground. Afterwards, check the console, the requests and the layout."""
    server_urls = []

    def open_page(client, width):
        server_urls.append(client.url)
        page.set_viewport_size({"width": width, "height": 800})
        page.set_default_timeout(15_000)
        page.goto(client.url)
        return page

    yield open_page
    # Chromium itself logs the 4xx responses that some tests provoke.
    assert [error for error in page.errors if not re.search("status of 40[01]", str(error))] == []
    assert all(url.startswith(tuple(server_urls)) for url in page.urls)
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")


def submit_text(page, text, max_tokens=8):
    page.fill("#max_tokens", str(max_tokens))
    page.fill("#prompt", text)
    page.click("#run")


def wait_until_idle(page):
    expect(page.locator("#stop")).to_be_disabled()
    expect(page.get_by_text("Generating…")).to_have_count(0)


def get_first_pane(page):
    return page.locator(".transcript").first


@pytest.mark.parametrize("width", [DESKTOP_WIDTH, PHONE_WIDTH])
def test_two_models_continue_a_text_and_say_why_they_stopped(open_playground, playground_client, width):
    page = open_playground(playground_client, width)
    submit_text(page, HTML_TEXT, max_tokens=20)
    wait_until_idle(page)
    expect(page.locator(".author")).to_have_text(["<i>chatty", "plain"])
    expect(page.locator(".echoed-prompt")).to_have_text([HTML_TEXT, HTML_TEXT])
    expect(page.locator(".finish-reason")).to_have_text(
        ["Stopped at Max tokens. 20 tokens.", "Stopped because the model's context is full. 12 tokens."]
    )
    assert page.locator("img, i").count() == 0
    assert page.errors == []


@pytest.mark.parametrize(("mode", "width"), [("continue", DESKTOP_WIDTH), ("chat", PHONE_WIDTH)])
def test_choosing_an_alternative_continues_from_it(open_playground, playground_client, mode, width):
    page = open_playground(playground_client, width)
    page.select_option("#mode", mode)
    page.fill("#temperature", "0")
    submit_text(page, "hi")
    wait_until_idle(page)
    tokens = get_first_pane(page).locator(".token")
    original_texts = tokens.all_text_contents()
    tokens.first.focus()
    for key in ("ArrowRight", "ArrowRight", "Enter"):
        page.keyboard.press(key)
    popover = page.locator("#token-popover")
    expect(popover).to_be_in_viewport(ratio=1)
    expect(popover.locator("h2")).to_contain_text(re.compile(r"had probability \d+\.\d+%"))
    alternative = popover.locator(".alternative:not([aria-current]) code").first
    chosen_text = alternative.text_content()
    alternative.click()
    expect(tokens).to_have_count(3 + 8)
    assert tokens.all_text_contents()[:3] == [*original_texts[:2], chosen_text]


@pytest.mark.parametrize("width", [DESKTOP_WIDTH, PHONE_WIDTH])
def test_a_chat_shows_reasoning_and_calls_and_sends_their_results(open_playground, agent_client, width):
    page = open_playground(agent_client, width)
    page.select_option("#mode", "chat")
    page.get_by_label("Second model", exact=True).select_option("")
    page.click("#chat-settings summary")
    page.fill("#tools", json.dumps([WEATHER_TOOL]))
    page.click("#chat-settings summary")
    submit_text(page, "Weather?", max_tokens=300)
    expect(page.locator(".reasoning-text")).to_have_text("Two cities.")
    expect(page.locator(".tool-call code")).to_have_text(
        ['get_weather({"city": "Oslo"})', 'get_weather({"city": "Rome"})']
    )
    for index, city in enumerate(("Oslo", "Rome")):
        page.locator(".tool-call input").nth(index).fill(f"sunny in {city}")
    page.reload()
    page.get_by_role("button", name="Send results").click()
    expect(page.locator(".assistant .content").last).to_have_text("It is sunny in both.")
    expect(page.locator(".finish-reason").last).to_contain_text("The model ended the text.")
    assert page.errors == []


def test_a_chat_offers_only_chat_models_and_sends_no_empty_message(open_playground, playground_client):
    page = open_playground(playground_client, DESKTOP_WIDTH)
    page.select_option("#mode", "chat")
    expect(page.get_by_label("First model", exact=True).locator("option")).to_have_text(["<i>chatty"])
    page.fill("#prompt", " \n")
    page.press("#prompt", "Enter")
    expect(page.locator("#run")).to_be_disabled()
    assert not any("chat/completions" in url for url in page.urls)


def test_the_transcript_follows_the_answer_and_clear_stops_it(open_playground, playground_client):
    page = open_playground(playground_client, PHONE_WIDTH)
    page.select_option("#mode", "chat")
    submit_text(page, "a line\n" * 60, max_tokens=50000)
    expect(page.locator(".token").nth(100)).to_be_attached()
    expect(page.locator(".finish-reason")).to_be_in_viewport()
    page.click("#clear")
    wait_until_idle(page)
    wait_until_metric(playground_client, 'zoo_sequences{model="<i>chatty"} 0.0')
    expect(page.locator(".entry")).to_have_count(0)


def test_an_error_is_in_view_in_the_pages_terms_and_loses_no_text(open_playground, playground_client):
    page = open_playground(playground_client, PHONE_WIDTH)
    page.select_option("#mode", "chat")
    page.fill("#top_p", "7")
    submit_text(page, "keep me")
    expect(page.locator("#error")).to_be_in_viewport(ratio=1)
    expect(page.locator("#error")).to_contain_text("Top-p must be less than or equal to 1")
    expect(page.locator("#prompt")).to_have_value("keep me")
    page.fill("#top_p", "1")
    page.select_option("#mode", "continue")
    submit_text(page, "a" * 50)
    expect(page.locator("#error")).to_have_text(
        "plain: the prompt has 50 tokens, and the context holds 40. Shorten it."
    )


def test_text_and_its_author_survive_a_model_change_a_mode_change_and_a_reload(open_playground, playground_client):
    page = open_playground(playground_client, DESKTOP_WIDTH)
    submit_text(page, "first draft")
    wait_until_idle(page)
    expected_text = get_first_pane(page).text_content()
    page.get_by_label("First model", exact=True).select_option("plain")
    page.select_option("#mode", "chat")
    page.fill("#prompt", "second draft")
    page.reload()
    expect(page.locator("#prompt")).to_have_value("second draft")
    expect(page.locator("#max_tokens")).to_have_value("8")
    page.select_option("#mode", "continue")
    expect(page.locator("#prompt")).to_have_value("first draft")
    expect(page.get_by_label("First model", exact=True)).to_have_value("plain")
    assert get_first_pane(page).text_content() == expected_text
    assert expected_text.startswith("<i>chatty")


def test_the_key_prompt_keeps_the_draft_and_chat_needs_a_chat_model(open_playground):
    with run_server({"plain": build_tiny_model()}, api_key="secret") as client:
        page = open_playground(client, PHONE_WIDTH)
        page.fill("#prompt", "typed first")
        page.fill("#key", "wrong")
        page.press("#key", "Enter")
        expect(page.locator("#error")).to_contain_text("The API key is missing or wrong")
        page.fill("#key", "secret")
        page.press("#key", "Enter")
        page.click("#run")
        expect(page.locator(".echoed-prompt")).to_have_text("typed first")
        expect(page.locator("#mode [value=chat]")).to_be_disabled()
        wait_until_idle(page)


def test_probabilities_are_never_in_exponent_notation(page, playground_client):
    page.goto(playground_client.url)
    script = "async () => [0, -0.1, -5, -50].map((await import('./playground/wording.js')).formatProbability)"
    assert page.evaluate(script) == [">99.9%", "90.5%", "0.67%", "<0.01%"]
