"""The playground, in Chromium, against a real server."""

import json
import os
import shutil
import subprocess
import threading
from contextlib import contextmanager

import pytest

from causeway import EndpointHandler, MathHandler
from causeway.math.calibration import Calibration
from testbed.tiny import guesser
from tests.support import eventually, python
from tests.support.server import Gate, gauges, serving

playwright = pytest.importorskip("playwright.sync_api")
expect = playwright.expect
CHROMIUM = shutil.which("chromium")
pytestmark = [
    pytest.mark.slow,
    pytest.mark.xdist_group("browser"),
    pytest.mark.skipif(not CHROMIUM, reason="there is no chromium on the PATH"),
]
HOSTILE = "<script>window.hacked = 1</script><img src=x onerror='window.hacked = 1'>"


@pytest.fixture(scope="module")
def browser():
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=CHROMIUM)


@contextmanager
def opened(browser, server, path="/ui", **options):
    """The page, which must raise nothing, run nothing of a model's, and call no other host."""
    page, faults = browser.new_context(**options).new_page(), []
    page.on("pageerror", faults.append)
    page.on(
        "request",
        lambda request: (
            request.url.startswith((server.url, "data:", "blob:")) or faults.append(request)
        ),
    )
    assert (
        "default-src 'none'" in page.goto(f"{server.url}{path}").headers["content-security-policy"]
    )
    yield page
    assert (
        faults,
        page.evaluate("window.hacked"),
        page.locator("main img:not(.picture)").count(),
    ) == (
        [],
        None,
        0,
    )
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
    page.context.close()


PHONE = {"viewport": {"width": 360, "height": 700}, "color_scheme": "dark", "has_touch": True}


def say(page, text):
    page.get_by_label("Message", exact=True).fill(text)
    page.keyboard.press("Enter")


def press(place, name):
    place.get_by_role("button", name=name, exact=True).last.click()


def bodies(page, route="completions"):
    sent = []
    page.on("request", lambda r: r.url.endswith(route) and sent.append(r.post_data_json))
    return sent


def printed(page, **variables):
    curl, code = page.locator("#code pre").all_text_contents()
    assert not any(value in curl + code for value in variables.values())
    by_curl = subprocess.check_output(["bash", "-c", curl], env=os.environ | variables, text=True)
    assert python("-c", code, **variables).stdout == by_curl
    return by_curl


def test_a_key_that_is_missing_then_wrong_then_right(browser, scripted):
    handler = EndpointHandler(scripted(HOSTILE, " bye", "</s>"))
    with serving(handler, api_key="sesame") as server, opened(browser, server, **PHONE) as page:
        say(page, f"it's $(exit) {HOSTILE}\\")
        reply = page.locator(".assistant")
        expect(reply.get_by_role("alert")).to_contain_text("needs an API key")
        expect(reply.get_by_role("alert")).to_be_in_viewport()
        for key, shown in (("wrong", "did not accept"), ("sesame", f"{HOSTILE} bye")):
            press(reply, "Enter the key")
            page.keyboard.press("Control+A")
            page.keyboard.type(key)
            press(reply, "Try again")
            expect(reply).to_contain_text(shown)
        expect(reply).to_contain_text("3 tokens")
        assert printed(page, CAUSEWAY_API_KEY="sesame") == f"{HOSTILE} bye\n"


def test_markdown_reasoning_editing_and_a_reload(browser, scripted):
    said = "**Bold** $\\frac12$\n```py\nx = 1\n```"
    handler = EndpointHandler(scripted("<think>", "Hm.", "</think>", said, "</s>"))
    clipboard = {"permissions": ["clipboard-read", "clipboard-write"]}
    with serving(handler) as server, opened(browser, server, **clipboard) as page:
        sent = bodies(page)
        page.get_by_label("System prompt").fill("S")
        page.get_by_label("Seed").fill(seed := str(2**63 + 1))
        for count, text in enumerate(["one", "two"], 1):
            say(page, text)
            expect(page.get_by_role("button", name="Regenerate")).to_have_count(count)
        assert [m["content"] for m in sent[-1]["messages"]] == ["S", "one", said, "two"]
        assert sent[-1]["seed"] == seed

        page.reload()
        expect(page.get_by_label("Seed")).to_have_value(seed)
        expect(page.locator(".assistant :is(strong, mfrac, pre)")).to_have_text(
            ["Bold", "12", "x = 1"] * 2
        )
        expect(page.get_by_text("Hm.").first).to_be_hidden()
        press(page.locator("figure"), "Copy")
        assert page.evaluate("navigator.clipboard.readText()") == "x = 1"

        page.get_by_role("button", name="Edit").first.click()
        page.get_by_label("Edited message").fill("three")
        page.keyboard.press("Enter")
        expect(page.locator(".user")).to_have_text(["three"])
        press(page, "Regenerate")
        expect(page.locator(".assistant")).to_contain_text("5 tokens")
        assert [[m["content"] for m in body["messages"]] for body in sent[2:]] == [
            ["S", "three"]
        ] * 2


def test_settings_are_checked_under_their_labels_and_a_schema_binds(browser, tiny_llm):
    with serving(EndpointHandler(tiny_llm)) as server, opened(browser, server) as page:
        page.get_by_label("Top p").fill("2")
        expect(page.locator("aside")).to_contain_text(
            problem := "Top p must be above 0 and at most 1."
        )
        say(page, "Hi")
        expect(page.get_by_role("alert")).to_contain_text(problem)
        page.get_by_label("Top p").fill("1")
        page.get_by_label("JSON schema").fill('{"const": null}')
        press(page, "Try again")
        expect(page.locator(".assistant pre")).to_have_text("null")
        assert printed(page) == "null\n"


def test_a_base_and_its_adapter_side_by_side(browser, tmp_path):
    from tests.support.adapters import oracle, train

    base = oracle.build(tmp_path / "base", "llama", **oracle.AWKWARD)
    train(base, tmp_path / "tuned", target_modules=["q_proj"])
    handler = EndpointHandler(base, adapters={"tuned": tmp_path / "tuned"})
    with serving(handler) as server, opened(browser, server) as page:
        sent = bodies(page)
        page.get_by_label("Beside").select_option("tuned")
        page.get_by_label("Most tokens").fill("1")
        say(page, "Hi")
        expect(page.locator(".assistant > h2")).to_have_text(["base", "tuned"])
        expect(page.get_by_text("Raise Most tokens")).to_have_count(2)
        assert sorted(body["model"] for body in sent) == ["base", "tuned"]


def test_scrolling_and_typing_during_a_reply_and_then_stop(browser, scripted):
    folder = scripted("a1\n\n" * 60, "b2\n\n" * 60)
    gate = Gate(handler := EndpointHandler(folder, speculate=False))
    with serving(handler) as server, opened(browser, server) as page:
        gate.passes.release()
        say(page, "Go")
        expect(page.locator(".prose p")).to_have_count(60)
        assert page.evaluate("turns.scrollTop") > 0
        page.evaluate("turns.scrollTop = 0")
        say(page, "Typed while waiting")
        gate.passes.release()
        expect(page.locator(".prose p")).to_have_count(120)
        assert page.evaluate("turns.scrollTop") == 0
        press(page, "Stop")
        eventually(lambda: handler._service.engines.loops[0]._cancelled)
        gate.open()
        eventually(lambda: gauges(server)["causeway_kv_blocks_used"] == 0)
        expect(page.locator(".assistant")).to_contain_text("Stopped before its end")
        expect(page.get_by_label("Message")).to_have_value("Typed while waiting")


def test_a_lost_server_and_a_broken_reply(browser, server):
    half = 'data: {"choices": [{"delta": {"content": "Half"}}]}\n\n'
    with opened(browser, server) as page:
        page.route("**/completions", lambda route: route.abort())
        say(page, "Hi")
        expect(page.get_by_role("alert")).to_contain_text("cannot be reached")
        page.route("**/completions", lambda route: route.fulfill(body=half))
        press(page, "Try again")
        expect(page.locator(".assistant")).to_contain_text("HalfThe connection broke")


def test_alternatives_stand_by_their_token_and_are_pinned(browser, scripted):
    handler = EndpointHandler(scripted(HOSTILE, "</s>"))
    with serving(handler) as server, opened(browser, server, **PHONE) as page:
        page.get_by_role("link", name="Likelihood").press("Enter")
        page.get_by_label("Text to score").fill(f"a🦙 {HOSTILE}")
        page.keyboard.press("Enter")
        expect(page.locator("#tokens")).to_have_text(f"a🦙 {HOSTILE}")
        llama, card = page.get_by_role("button", name="🦙"), page.get_by_role("tooltip")
        llama.tap()
        expect(card).to_contain_text("is 4 tokens")
        expect(card).not_to_contain_text("\ufffd")
        box, line = card.bounding_box(), llama.bounding_box()["y"]
        assert 0 < box["y"] - line < 50 or 0 < line - box["y"] - box["height"] < 20
        page.keyboard.press("Tab")
        expect(card).to_contain_text("is 4 tokens")
        page.keyboard.press("Enter")
        expect(card).not_to_contain_text("is 4 tokens")
        page.keyboard.press("Escape")
        expect(card).to_be_hidden()
        assert float(printed(page)) > 1


def test_math_shows_a_tie_its_solutions_and_copies(browser, tmp_path):
    handler = MathHandler(guesser(tmp_path))
    asked = {"inputs": "?", "samples": 2, "temperature": 0.7}
    seed = next(n for n in range(99) if handler(asked | {"seed": n})["agreement"] == 0.5)
    with serving(handler) as server, opened(browser, server, **PHONE) as page:
        page.get_by_role("link", name="Math").click()
        page.get_by_label("Samples").fill("2")
        page.get_by_label("Seed").fill(str(seed))
        press(page, "Solve")
        expect(verdict := page.locator("#verdict")).to_contain_text("A tie among 2 answers")
        expect(verdict).to_contain_text("50%: the share of solutions that agree")
        expect(page.get_by_text("1 of 2")).to_have_count(2)
        page.get_by_text("Solution 2").click()
        expect(page.locator("#solved menclose")).to_be_visible()
        assert printed(page) == verdict.locator("dd .prose").first.text_content() + "\n"
        page.get_by_label("Temperature").fill("0")
        press(page, "Solve")
        expect(verdict).to_contain_text("The solutions are copies")


def test_math_shows_progress_a_forced_answer_and_nothing_after_stop(browser, scripted):
    gate = Gate(
        handler := MathHandler(scripted("Hmm", "</s>", "{", "<b>7", "}. More"), speculate=False)
    )
    with serving(handler) as server, opened(browser, server) as page:
        page.get_by_role("link", name="Math").click()
        press(page, "Solve")
        expect(solved := page.locator("#solved")).to_contain_text("Solving: 0 of 8 done")
        gate.open()
        expect(solved).to_contain_text("Solution 8: <b>7; the answer was forced")
        expect(solved).to_contain_text("made to write one")
        gate.passes = threading.Semaphore(0)
        press(page, "Solve")
        press(page, "Stop")
        expect(solved).to_have_text("Stopped.")
        gate.open()


def test_nothing_typed_is_lost(browser, scripted):
    handler = EndpointHandler(scripted("Yes", "</s>"))
    with serving(handler) as server, opened(browser, server) as page:
        idle = page.context.new_page()
        idle.goto(page.url)
        said, replies = page.locator(".user"), page.get_by_role("button", name="Regenerate")
        for count, text in enumerate(["one", "two"], 1):
            say(page, text)
            expect(replies).to_have_count(count)
        replies.first.click()
        expect(page.locator(".versions")).to_contain_text("2 of 2")
        expect(replies).to_have_count(1)
        press(page, "Earlier version")
        expect(said).to_have_text(["one", "two"])
        idle.close(run_before_unload=True)

        press(page, "New chat")
        page.get_by_label("Message", exact=True).fill("a draft")
        page.get_by_role("link", name="Math").click()
        page.get_by_label("Problem").fill("a problem")
        page.reload()
        expect(page.get_by_label("Problem")).to_have_value("a problem")
        page.get_by_role("link", name="Chat").click()
        expect(page.get_by_label("Message", exact=True)).to_have_value("a draft")
        expect(page.locator("#code")).to_be_visible()
        expect(said).to_have_count(0)
        page.get_by_label("Saved conversations").select_option(label="one")
        expect(said).to_have_text(["one", "two"])


def test_the_first_releases_conversation_opens(browser, server):
    turns = [{"text": "Old", "replies": [{"model": "", "content": "Kept", "state": "stop"}]}]
    with opened(browser, server) as page:
        page.evaluate("turns => localStorage['causeway.turns'] = JSON.stringify(turns)", turns)
        for _ in range(2):
            page.reload()
            expect(page.locator(".turn")).to_contain_text("OldReasoningKept")


def test_an_error_shows_once_and_lasts_as_long_as_its_cause(browser, scripted):
    handler = EndpointHandler(scripted("Yes", "</s>"))
    with serving(handler, api_key="sesame") as server, opened(browser, server) as page:
        alerts, sent = page.get_by_role("alert"), bodies(page)
        expect(alerts).to_have_count(1)
        say(page, "refused")
        expect(page.locator(".assistant").get_by_role("alert")).to_be_visible()
        expect(alerts).to_have_count(1)
        page.get_by_label("API key").fill("sesame")
        expect(alerts).to_have_count(0)
        say(page, "served")
        expect(page.locator(".assistant").last).to_contain_text("Yes")
        assert [message["content"] for message in sent[-1]["messages"]] == ["served"]

        page.get_by_label("JSON schema").fill('{"type": "object",\n "required" ["a"]}')
        expect(page.locator("aside")).to_contain_text("line 2 column 13")
        page.get_by_label("JSON schema").fill('{"type": "string", "maxLenght": 3}')
        say(page, "misspelt")
        expect(alerts).to_contain_text("did you mean 'maxLength'")
        page.get_by_label("JSON schema").fill("")
        expect(alerts).to_have_count(0)

        page.route("**/completions", lambda route: None)
        page.route("**/health", lambda route: route.abort())
        say(page, "unheard")
        expect(alerts).to_contain_text("is not answering", timeout=20_000)


def test_history_follows_the_adapter_and_one_side_is_regenerated(browser, tmp_path):
    from tests.support.adapters import oracle, train

    base = oracle.build(tmp_path / "base", "llama", **oracle.AWKWARD)
    train(base, tmp_path / "tuned", target_modules=["q_proj"])
    handler = EndpointHandler(base, adapters={"tuned": tmp_path / "tuned"})

    def answer(route, model=None):
        model = model or route.request.post_data_json["model"]
        choice = {"delta": {"content": f"by {model}"}, "finish_reason": "stop"}
        event = json.dumps({"model": model, "choices": [choice]})
        route.fulfill(body=f"data: {event}\n\ndata: [DONE]\n\n")

    with serving(handler) as server, opened(browser, server) as page:
        page.route("**/completions", lambda route: answer(route))
        sent, replies = bodies(page), page.get_by_role("button", name="Regenerate")
        page.get_by_label("Beside").select_option("tuned")
        say(page, "one")
        expect(replies).to_have_count(2)
        page.locator("[name=model]").select_option("tuned")
        page.get_by_label("Beside").select_option("base")
        say(page, "two")
        expect(replies).to_have_count(4)
        assert [b["messages"][1]["content"] for b in sent[2:]] == [
            f"by {b['model']}" for b in sent[2:]
        ]
        replies.last.click()
        expect(page.locator(".versions")).to_contain_text("2 of 2")
        expect(replies).to_have_count(4)
        assert [body["model"] for body in sent[4:]] == ["base"]

        page.route("**/completions", lambda route: answer(route, "base"))
        say(page, "three")
        expect(page.get_by_role("alert")).to_contain_text("no longer has tuned")


@pytest.mark.parametrize("way", ["paste", "drop"])
def test_an_image_is_pasted_or_dropped(browser, server, way):
    give = """(field, way) => {
        const data = new DataTransfer();
        data.items.add(new File(["abc"], "a.png", { type: "image/png" }));
        const Kind = way === "drop" ? DragEvent : ClipboardEvent;
        field.focus();
        const given = { dataTransfer: data, clipboardData: data, bubbles: true };
        field.dispatchEvent(new Kind(way, given));
    }"""
    with opened(browser, server) as page:
        sent = bodies(page)
        page.get_by_label("Message", exact=True).evaluate(give, way)
        expect(page.locator("#attached img")).to_have_count(1)
        press(page, "Remove")
        page.get_by_label("Message", exact=True).evaluate(give, way)
        expect(page.locator("#attached img")).to_have_count(1)
        say(page, "What is it?")
        expect(page.get_by_role("alert")).to_contain_text("image")  # this model takes none
        expect(page.locator(".user img")).to_have_count(1)
        assert (
            sent[0]["messages"][0]["content"][0]["image_url"]["url"] == "data:image/png;base64,YWJj"
        )


def test_a_line_break_can_be_pointed_at_and_its_card_stays_on_the_screen(browser, server):
    with opened(browser, server, viewport={"width": 900, "height": 480}) as page:
        page.get_by_role("link", name="Likelihood").click()
        page.get_by_label("Text to score").fill("a\n" * 9)
        press(page, "Score")
        last = page.locator("#tokens .break").last
        assert last.bounding_box()["width"] > 8
        last.evaluate("span => { span.scrollIntoView(false); span.focus(); }")
        box = page.get_by_role("tooltip").bounding_box()
        assert 0 <= box["y"] <= 480 - box["height"]


def test_math_explains_an_early_stop_and_an_unused_calibration(browser, scripted, tmp_path):
    weights = dict.fromkeys(
        ["agreement", "answer_log_odds", "stated_confidence", "states_confidence"], 0
    )
    (file := tmp_path / "fit.json").write_text(Calibration("other", {}, 0, weights).to_json())
    handler = MathHandler(scripted("\\boxed{7}", "</s>"), calibration=file)
    with serving(handler) as server, opened(browser, server) as page:
        page.get_by_role("link", name="Math").click()
        page.get_by_label("Samples").fill("24")
        press(page, "Solve")
        expect(page.locator("#verdict")).to_contain_text("stopped after 8 of 24 samples")
        expect(page.locator("#verdict")).to_contain_text("made for another model or precision")


def test_the_api_page_works_offline_with_a_key(browser, tiny_llm):
    with (
        serving(EndpointHandler(tiny_llm), api_key="k") as server,
        opened(browser, server, "/docs") as page,
    ):
        press(page, "Authorize")
        page.locator(".modal-ux input").fill("k")
        page.locator(".modal-ux .authorize").click()
        page.locator(".modal-ux .btn-done").click()
        page.get_by_text("/v1/embeddings").click()
        press(page, "Execute")
        expect(page.locator(".live-responses-table")).to_contain_text('"embedding"')

        for path, methods in server.get("/openapi.json").json()["paths"].items():
            if "post" in methods and "lora_adapter" not in path:
                body = methods["post"]["requestBody"]["content"]["application/json"]["example"]
                assert (
                    server.post(path, json=body, headers={"x-api-key": "k"}).status_code == 200
                ), path
