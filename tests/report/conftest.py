import pytest


@pytest.fixture
def visit(browser, tmp_path):
    """Opens a result's report. The test fails on any console message, and on any request for another file."""
    contexts, faults = [], []

    def opened(source, width=1100, scripts=True):
        report = source.report() if hasattr(source, "report") else source
        address = report.save(tmp_path / "page.html", overwrite=True).as_uri()
        contexts.append(
            browser.new_context(offline=True, reduced_motion="reduce", java_script_enabled=scripts)
        )
        page = contexts[-1].new_page()
        page.set_default_timeout(20_000)
        page.set_viewport_size({"width": width, "height": 800})
        page.on("console", lambda message: faults.append(message.text))
        page.on("pageerror", faults.append)
        page.on("request", lambda x: x.url.startswith((address, "data:")) or faults.append(x.url))
        page.goto(address)
        return page

    yield opened
    for context in contexts:
        context.close()
    assert not faults
