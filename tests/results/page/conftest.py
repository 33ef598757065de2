import shutil

import pytest

from benchmark.results.document import Document
from benchmark.results.exports import render
from benchmark.results.page import as_page
from benchmark.results.public import Results

FLAGS = "--disable-gpu --disable-quic --no-first-run --disable-background-networking --disable-component-update"


@pytest.fixture(scope="module")
def browser():
    api = pytest.importorskip("playwright.sync_api")
    program = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    if program is None:
        pytest.skip("needs Chromium")
    with api.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=program, args=[*FLAGS.split(), "--disable-sync"])


@pytest.fixture(scope="module")
def tab(browser):
    return browser.new_context(offline=True, permissions=["clipboard-read", "clipboard-write"]).new_page()


@pytest.fixture
def show(tab, tmp_path):
    """Opens the page of a result or a document. It must raise no error, and ask for nothing but itself."""
    problems = []
    listeners = {
        "pageerror": lambda error: problems.append(error),
        "console": lambda message: problems.append(message.text),
        "request": lambda request: request.url.partition("#")[0].endswith("page.html") or problems.append(request.url),
    }
    for event, listener in listeners.items():
        tab.on(event, listener)

    def show(result):
        if isinstance(result, Results):
            result = result._to_result()
        html = as_page(result, "") if isinstance(result, Document) else render(result, "html")
        (tmp_path / "page.html").write_text(html, encoding="utf-8")
        tab.goto((tmp_path / "page.html").as_uri())
        tab.evaluate("new Promise((done) => requestAnimationFrame(() => requestAnimationFrame(done)))")
        return tab

    yield show
    tab.evaluate("localStorage.clear()")
    tab.set_viewport_size({"width": 1280, "height": 720})
    for event, listener in listeners.items():
        tab.remove_listener(event, listener)
    assert not problems
