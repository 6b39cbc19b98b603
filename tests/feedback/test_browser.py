"""The command, as a person runs it: in a process of its own, and through a real browser."""

import contextlib
import json
import subprocess
import sys
import time
import urllib.error
import urllib.request

import pytest

import qrover as qr

FRESH = "train", "CartPole-v1", "--preferences", "browser", "--comparisons", "16", "--max-steps", "1000000"


@contextlib.contextmanager
def teaching(out, *words):
    command = [sys.executable, "-m", "qrover", *words, "--out", out, "--quiet", "--episodes", "5"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        try:
            line = next(line for line in process.stderr if line.startswith("Judge the clips at"))
            yield process, line.split()[-1]
        finally:
            process.kill()


def press(page, key, answered):
    page.wait_for_selector("#pair:not([data-question=''])[data-question]", timeout=60_000)
    page.keyboard.press(key)
    page.wait_for_selector(f"text={answered} of 16 answered")


def test_from_the_first_question_through_a_kill_to_the_saved_run(browser, tmp_path):
    page, out, faults = browser.new_page(), tmp_path / "run", []
    page.on("pageerror", faults.append)
    with teaching(out, *FRESH[:-2]) as (process, address):
        page.goto(address)
        for answered, key in enumerate(["ArrowLeft", "ArrowDown", "ArrowRight"], 1):
            press(page, key, answered)
            assert len(list(out.glob("answers/*"))) == answered
        press(page, "ArrowUp", 2)
        page.reload()
        press(page, "ArrowLeft", 3)
        page.wait_for_selector("#agent:not([hidden])")
        assert page.locator("#left img").evaluate("picture => picture.naturalWidth") == 480
        deadline = time.monotonic() + 30
        while not (out / "run.json").exists() and time.monotonic() < deadline:
            time.sleep(0.1)
        process.kill()
        page.wait_for_selector("text=Training has stopped")
    with teaching(out, "train", "--resume") as (process, address):
        page.goto(address)
        for answered in range(4, 17):
            press(page, "ArrowRight", answered)
        page.wait_for_selector("text=Finished", timeout=60_000)
        printed, _ = process.communicate(timeout=60)
    run = qr.load(out)
    assert "made 16 comparisons" in printed
    assert (run.preferences.comparisons, run.preferences.ties, faults) == (16, 1, [])
    assert run.preferences.preferred.count == 1


def test_only_its_own_page_may_read_or_answer(tmp_path):
    def ask(address, body=None, **headers):
        request = urllib.request.Request(address, body and json.dumps(body).encode(), headers)
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=10) as reply:
            return json.load(reply)

    with teaching(tmp_path / "run", *FRESH) as (_, address):
        origin, deadline = "/".join(address.split("/")[:3]), time.monotonic() + 60
        assert origin.startswith("http://127.0.0.1:")
        while not ask(address + "state")["questions"] and time.monotonic() < deadline:
            time.sleep(0.1)
        answer = {"number": 1, "choice": "left"}
        for refused in (
            lambda: ask(origin + "/guess/state"),
            lambda: ask(address + "state", Host="example.invalid"),
            lambda: ask(address + "answer", answer),
            lambda: ask(address + "answer", answer, Origin="http://example.invalid"),
        ):
            with pytest.raises(urllib.error.HTTPError, match="403"):
                refused()
        assert [ask(address + "answer", answer, Origin=origin)["answered"] for _ in range(2)] == [1, 1]
