import functools
import os
import shutil

import pytest
import torch

import zoo
from support import require_hub, skip_outside_ci
from support.hub import StandInHub


@pytest.fixture(autouse=True)
def isolate_environment(tmp_path, tmp_path_factory, monkeypatch):
    """Run each test in an empty directory, with no zoo settings from the environment and a fixed seed."""
    monkeypatch.chdir(tmp_path)
    for name in ("ZOO_REGISTRY", "ZOO_DISABLE_PLUGINS"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("ZOO_CACHE", str(tmp_path_factory.mktemp("cache")))
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def pretrained():
    """A function that loads a real model, and caches the last three. Tests must not change them."""

    @functools.lru_cache(maxsize=3)
    def load_model(name):
        require_hub()
        return zoo.load(name)

    return load_model


@pytest.fixture
def gpt2(pretrained):
    return pretrained("gpt2")


@pytest.fixture
def hub(tmp_path):
    with StandInHub(tmp_path / "hub") as stand_in:
        yield stand_in


def pytest_configure():
    if os.environ.get("PYTEST_XDIST_WORKER"):
        torch.set_num_threads(1)
        os.environ["OMP_NUM_THREADS"] = "1"  # For subprocesses, whose threads would spin while they wait for a core.


@pytest.fixture
def page():
    """A page in headless Chromium, whose console errors and requests are collected."""
    browser_path = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    if not browser_path:
        skip_outside_ci("Chromium is not installed")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=browser_path) as browser:
        page = browser.new_page()
        page.errors, page.urls = [], []
        page.on("console", lambda message: message.type == "error" and page.errors.append(message.text))
        page.on("pageerror", lambda error: page.errors.append(error))
        page.on("request", lambda request: request.url.startswith("data:") or page.urls.append(request.url))
        yield page
