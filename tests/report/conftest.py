import pytest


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
