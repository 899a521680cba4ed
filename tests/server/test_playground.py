"""The playground, in Chromium, against a real server."""

import os
import shutil
import subprocess
from contextlib import contextmanager

import pytest

from causeway import EndpointHandler
from tests.support import eventually, python
from tests.support.server import Gate, gauges, serving

playwright = pytest.importorskip("playwright.sync_api")
expect = playwright.expect
CHROMIUM = shutil.which("chromium")
pytestmark = pytest.mark.skipif(not CHROMIUM, reason="there is no chromium on the PATH")
HOSTILE = "<script>window.hacked = 1</script><img src=x onerror='window.hacked = 1'>"


@pytest.fixture(scope="module")
def browser():
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=CHROMIUM)


@contextmanager
def opened(browser, server, **options):
    """The page, which must raise nothing, run nothing of a model's, and call no other host."""
    page, faults = browser.new_page(**options), []
    page.on("pageerror", faults.append)
    page.on("request", lambda request: request.url.startswith(server.url) or faults.append(request))
    assert "default-src 'none'" in page.goto(f"{server.url}/ui").headers["content-security-policy"]
    yield page
    assert (faults, page.evaluate("window.hacked"), page.locator("main img").count()) == (
        [],
        None,
        0,
    )
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
    page.close()


def say(page, text):
    page.get_by_label("Message").fill(text)
    page.keyboard.press("Enter")


def test_chat_with_a_key_and_code_that_runs(browser, scripted):
    handler = EndpointHandler(scripted(HOSTILE, " bye", "</s>"))
    with serving(handler, api_key="sesame") as server, opened(browser, server) as page:
        expect(page.get_by_role("alert")).to_contain_text("API key")
        page.get_by_label("API key").fill("sesame")
        say(page, f"it's $(exit) {HOSTILE}\\")
        expect(page.locator(".assistant")).to_have_text(f"{HOSTILE} bye")
        expect(page.locator("#speed")).to_contain_text("3 tokens")
        curl, code = (page.locator(name).text_content() for name in ("#curl", "#python"))
        assert "sesame" not in curl + code
        assert '" bye"' in python("-c", code, CAUSEWAY_API_KEY="sesame").stdout
        keyed = os.environ | {"CAUSEWAY_API_KEY": "sesame"}
        assert '" bye"' in subprocess.check_output(["bash", "-c", curl], env=keyed, text=True)


def test_stop_cancels_the_reply_and_keeps_its_start(browser, scripted):
    gate = Gate(handler := EndpointHandler(scripted("a1", "b2")))
    with serving(handler) as server, opened(browser, server) as page:
        gate.passes.release()
        say(page, "Go")
        expect(page.locator(".assistant")).to_have_text("a1")
        page.get_by_role("button", name="Stop").click()
        eventually(lambda: handler._service.engines.loops[0]._cancelled)
        gate.open()
        eventually(lambda: gauges(server)["causeway_kv_blocks_used"] == 0)
        expect(page.get_by_role("button", name="Send")).to_be_enabled()
        expect(page.get_by_role("alert")).to_be_hidden()


def test_likelihood_and_math_by_keyboard_on_a_dark_phone(browser, scripted):
    handler = EndpointHandler(scripted(HOSTILE, "\\boxed{<b>7}", "</s>"))
    phone = {"viewport": {"width": 360, "height": 700}, "color_scheme": "dark"}
    with serving(handler) as server, opened(browser, server, **phone) as page:
        page.get_by_role("link", name="Likelihood").press("Enter")
        page.get_by_label("Text to score").fill(f"a🦙 {HOSTILE}")
        page.keyboard.press("Enter")
        expect(page.locator("#tokens")).to_have_text(f"a🦙 {HOSTILE}")
        page.get_by_role("button", name="Score").press("Tab")
        expect(page.locator("#alternatives tr").first).to_contain_text("<script>")

        page.get_by_role("link", name="Math").press("Enter")
        page.get_by_label("Problem").press("Enter")
        expect(page.locator("#verdict")).to_have_text("<b>7, with 100% confidence (agreement)")
        expect(page.locator("#votes tr")).to_have_text(["<b>78"])
        expect(page.locator("#solution")).to_contain_text(HOSTILE)
