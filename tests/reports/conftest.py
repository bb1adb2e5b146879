from pathlib import Path

import pytest


@pytest.fixture(params=[1280, 390])
def open_page(request, page):
    """A function that opens a file at one width. The page must fit, log no error and request nothing else."""
    page.set_viewport_size({"width": request.param, "height": 800})

    def open_file(path):
        page.goto(Path(path).absolute().as_uri())
        return page

    yield open_file
    assert page.evaluate("document.documentElement.scrollWidth") <= request.param
    assert page.errors == []
    assert all(url.startswith("file:") and url.endswith(".html") for url in page.urls)
