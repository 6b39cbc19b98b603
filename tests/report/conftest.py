import shutil

import pytest

FLAGS = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]


@pytest.fixture(scope="module")
def browser():
    playwright = pytest.importorskip("playwright.sync_api")
    if not (path := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("Chromium is not on PATH")
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=path, args=FLAGS)


@pytest.fixture
def visit(browser, tmp_path):
    """Opens a result's report. The test fails on any console message, and on any request for another file."""
    context, faults = browser.new_context(offline=True, reduced_motion="reduce"), []

    def opened(source, width=1100):
        report = source.report() if hasattr(source, "report") else source
        address = report.save(tmp_path / "page.html", overwrite=True).as_uri()
        page = context.new_page()
        page.set_viewport_size({"width": width, "height": 800})
        page.on("console", lambda message: faults.append(message.text))
        page.on("pageerror", faults.append)
        page.on("request", lambda x: x.url.startswith((address, "data:")) or faults.append(x.url))
        page.goto(address)
        return page

    yield opened
    context.close()
    assert not faults
