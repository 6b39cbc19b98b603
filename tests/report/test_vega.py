import pytest
import vl_convert

from qrover.report import vega


def test_the_script_that_another_process_made_is_used_and_kept(tmp_path, monkeypatch):
    expected = vega.vega_script()
    monkeypatch.setattr(vega.platformdirs, "user_cache_path", lambda name: tmp_path)
    monkeypatch.setattr(vl_convert, "javascript_bundle", lambda: pytest.fail("it was made in this process"))
    with vega.bundling_meanwhile():
        script = vega.vega_script.__wrapped__()
    assert script == expected
    assert [file.read_text(encoding="utf-8") for file in tmp_path.iterdir()] == [script]
