"""The page, as a user works it."""

import base64
import io
import json
import re
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest
from PIL import Image
from playwright.sync_api import expect

from support.adapters import random_adapter
from support.hub import REPO, contents
from support.page import last_reply, message_box, press, say
from support.puppet import AFTER_TOOLS, ENDLESS, call, write_puppet
from support.serving import MODELS

MARKUP = """<script>window.pwned = 1</script> <img src=x onerror="window.pwned = 1"> <b style="color: red">raw</b>

<code><iframe src="/health"></iframe>

[click](javascript:window.pwned=1) ![far](http://127.0.0.1:1/a.png) **bold**

```html
<p onclick="window.pwned = 1">
```"""

WATCH_CANVAS = """() => {
  window.mixed = false;
  new MutationObserver(() => mixed ||= !!document.querySelector(".tokens:has(.settled):has(.unsettled)"))
    .observe(document.body, {subtree: true, childList: true, attributes: true});
}"""

HAND_OVER_FILE = """(box, [kind, base64]) => {
  const data = new DataTransfer();
  data.items.add(new File([Uint8Array.from(atob(base64), (c) => c.charCodeAt(0))], "a.png", {type: "image/png"}));
  box.dispatchEvent(kind === "drop" ? new DragEvent(kind, {dataTransfer: data, bubbles: true, cancelable: true})
                                    : new ClipboardEvent(kind, {clipboardData: data}));
}"""


def test_the_empty_page_offers_the_repositories_of_the_readme(open_page, hub):
    page, _ = open_page()
    named = re.findall(
        r"^\| .* \| `([\w-]+/diffusiongemma[\w-]+)`", (MODELS.parents[1] / "README.md").read_text(), re.M
    )
    assert len(named) == 4
    for repo in named:
        expect(page.locator(".starters").get_by_text(f"{repo} (")).to_be_visible()
    page.get_by_role("button", name="Download").first.click()
    expect(page.get_by_text(f"cannot download {named[0]}")).to_be_visible()  # the stand-in Hub lacks it


def test_a_chat_is_streamed_saved_found_and_edited(open_page):
    page, server = open_page("tiny-diffusion", "--seed", 7)
    page.evaluate(WATCH_CANVAS)
    say(page, "Tell me a story.")
    expect(last_reply(page)).to_contain_text(re.compile(r"Once there was .* tokens/s · \d+ steps? in 1 block", re.S))
    assert page.evaluate("mixed")

    page.goto(server.url)
    page.get_by_label("Search chats").fill("ONCE THERE")
    page.locator("mark", has_text="Once there").click()
    press(page, "Think")
    press(page, "Edit")
    page.get_by_label("Edit your message").fill("What is the capital of France?")
    press(page, "Send again")
    expect(page.locator(".thought")).to_contain_text("I recall that its capital is Paris.")
    expect(last_reply(page).locator("> .prose")).to_have_text("The capital of France is Paris.")
    press(page, "Think")
    press(page, "Regenerate")
    expect(page.locator(".thought")).to_have_count(0)
    last_reply(page)
    page.reload()
    expect(page.locator(".message")).to_have_text([re.compile("capital of France\\?"), re.compile("is Paris")])

    press(page, "Rename")
    page.get_by_label("Title").fill("<i>Paris</i>")
    page.keyboard.press("Enter")
    expect(page.get_by_role("link", name="<i>Paris</i>")).to_be_visible()
    press(page, "Export")
    with page.expect_download() as download:
        press(page, "JSON")
    press(page, "Done")
    assert json.loads(Path(download.value.path()).read_text())["entries"][0]["name"] == "<i>Paris</i>"
    press(page, "Delete")
    page.get_by_role("dialog").get_by_role("button", name="Delete").click()

    for kind, colour in [("paste", "blue"), ("drop", "red")]:
        expect(page.get_by_text("A blank canvas")).to_be_visible()
        Image.new("RGB", (96, 96), colour).save(picture := io.BytesIO(), "PNG")
        message_box(page).evaluate(HAND_OVER_FILE, [kind, base64.b64encode(picture.getvalue()).decode()])
        expect(page.get_by_alt_text("Image to send")).to_be_visible()
        say(page, "What colour is this image?")
        expect(last_reply(page)).to_contain_text(f"The image is {colour}.")
        expect(page.get_by_alt_text("Attached image")).to_have_js_property("naturalWidth", 96)
        page.get_by_role("link", name="New chat").click()
    assert len(server.api("sessions")["sessions"]) == 2

    page.get_by_role("link", name="Decisions").click()
    press(page, "Decide")
    expect(page.locator(".answer").first.locator("small")).to_contain_text("billing")
    assert page.get_by_role("progressbar", name="furious").evaluate("bar => bar.value") > 0.5


def test_a_chat_switches_to_causal_decoding(open_page):
    page, server = open_page("tiny-diffusion-causal")
    press(page, "Chat settings")
    expect(page.get_by_label("Top-p")).to_be_hidden()
    page.get_by_label("Decoding").select_option("causal")
    expect(page.get_by_label("Entropy bound")).to_be_hidden()
    page.get_by_label("Top-p").fill("0.5")
    press(page, "Done")
    say(page, "List the planets.")
    expect(last_reply(page)).to_contain_text(re.compile("Neptune.*tokens/s", re.S))
    expect(last_reply(page)).not_to_contain_text("block")
    assert server.wait_for(requests_running=0)["speculation_accepted_total"] > 0


def test_approvals_markup_and_stop_behind_a_key(open_page, tmp_path):
    (work := tmp_path / "work").mkdir()
    script = {"Write.": call("write_file", path="a.txt", content="<b>\u202ehi</b>"), "Attack.": MARKUP}
    puppet = write_puppet(tmp_path / "puppet", script)
    keys = ["--api-key", "guest", "--admin-key", "secret"]
    page, _ = open_page(puppet, "--workspace", work, *keys, tolerated="status of 40")
    first = re.compile("(API|Admin) key$")  # by which of the page's first calls is refused first
    for label, key in [(first, "wrong"), ("That key was refused", "guest"), ("for inference only", "secret")]:
        page.get_by_label(label).fill(key)
        page.keyboard.press("Enter")

    for answer, outcome in [("Deny", "denied"), ("Allow", "done")]:
        say(page, "Write.")
        expect(page.locator(".asking dd")).to_have_text(["a.txt", r"<b>\u202ehi</b>"])
        assert not (work / "a.txt").exists()
        press(page, answer)
        expect(page.locator(".call .badge").last).to_have_text(outcome)
        expect(last_reply(page)).to_contain_text(AFTER_TOOLS)
    assert (work / "a.txt").read_text() == "<b>\u202ehi</b>"

    say(page, "Attack.")
    prose = last_reply(page).locator(".prose")
    expect(prose).to_contain_text('<script>window.pwned = 1</script> <img src=x onerror="window.pwned = 1">')
    assert prose.locator("script, img, b, iframe, [onclick], [style], [href^=javascript]").count() == 0
    expect(prose.locator("strong")).to_have_text("bold")
    prose.get_by_text("click", exact=True).click()
    assert page.evaluate("window.pwned") is None
    press(page, "Copy the code")
    assert page.evaluate("navigator.clipboard.readText()") == '<p onclick="window.pwned = 1">'

    say(page, ENDLESS)
    expect(page.locator(".live")).to_contain_text("and on and on")
    press(page, "Stop")
    expect(last_reply(page)).to_contain_text("stopped")
    page.reload()
    expect(last_reply(page)).to_contain_text(re.compile("and on and on.*stopped", re.S))


def test_from_no_model_through_a_job_to_a_switch_at_phone_width(open_page, gesso, hub):
    hub.files = contents(MODELS / "tiny-gemma4")
    page, server = open_page()
    page.set_viewport_size({"width": 360, "height": 700})

    def go(view):
        assert page.locator("main").evaluate("main => main.scrollWidth <= main.clientWidth")
        press(page, "Menu")
        page.get_by_role("navigation").get_by_role("link", name=view).click()

    page.get_by_role("link", name="Choose a model").click()
    page.get_by_label("Search the Hub").fill("tiny")
    press(page, "Search")
    page.locator(".item", has_text="7 downloads").get_by_role("button", name="Download").click()
    press(page, "Use")
    expect(page.get_by_text("in use", exact=True)).to_be_visible()
    assert server.get("/v1/models").json["data"][0]["id"] == REPO

    go("Jobs")
    press(page, "Quantize")
    expect(page.get_by_label("Log")).to_contain_text(re.compile("started.*done", re.S))
    expect(page.get_by_text("Saved in")).to_be_visible()
    (job,) = server.api("jobs")["jobs"]
    with closing(sqlite3.connect(Path(gesso.env["GESSO_HOME"]) / "gesso.db")) as store, store:
        for kind, step, loss in [("train", 1, 3), ("val", 1, 2.5), ("train", 2, 2)]:
            metric = json.dumps({"type": "metric", "kind": kind, "step": step, "loss": loss})
            store.execute("INSERT INTO job_events (job, event_json) VALUES (?, ?)", [job["id"], metric])
    page.reload()
    expect(page.locator(".chart figcaption > *")).to_have_text(["loss", "train 2", "val 2.5"])

    go("Models")
    page.locator(".item", has_text="-4bit").get_by_role("button", name="Use").click()
    expect(page.get_by_role("status").filter(has_text="-4bit is ready")).to_be_visible()

    random_adapter(MODELS / "tiny-gemma4", Path(gesso.env["GESSO_HOME"]) / "adapters" / "mild", seed=1, scale=0.01)
    go("New chat")
    press(page, "Chat settings")
    page.get_by_text("Sampling curve").click()
    press(page, "Neutral")
    page.get_by_label("Point 2:").press("ArrowUp")
    expect(page.get_by_text("--curve 0.0001:0.0001,0.1:0.112,100:100")).to_be_visible()
    press(page, "Preview")
    expect(page.get_by_label("After")).to_have_count(8)
    page.get_by_label("Sample with this curve").check()
    # The knots (0, 0), (1, 1), (3, 2) have the tangents 1, 9/13 and 1/2.
    value = page.evaluate("import('./web/lib/spline.js').then((m) => m.spline([[0, 0], [1, 1], [3, 2]])(0.5))")
    assert value == pytest.approx(0.5 + (1 - 9 / 13) / 8)

    page.get_by_label("System prompt").fill("Be brief.")
    page.get_by_label("Seed").fill("9007199254740993")
    page.get_by_label("Adapter").select_option("mild")
    press(page, "Done")
    with page.expect_request("**/send") as request:
        say(page, "What is the capital of France?")
    expect(last_reply(page)).to_contain_text("Paris")
    sent = request.value.post_data_json
    assert (sent["system"], len(sent["settings"]["curve"]["points"])) == ("Be brief.", 3)

    # All of that is the chat's own: it outlasts a reload, and does not reach the next chat.
    page.reload()
    say(page, "What is the capital of France?")
    expect(page.locator(".stats")).to_have_text([re.compile(r"-4bit \+ mild · ")] * 2)
    assert last_reply(page).locator(".stats").get_attribute("title").endswith("Seed: 9007199254740993")
    for system, seed, adapter in [("Be brief.", "9007199254740993", "mild"), ("", "", "none")]:
        press(page, "Chat settings")
        for label, value in [("System prompt", system), ("Seed", seed), ("Adapter", adapter)]:
            expect(page.get_by_label(label)).to_have_value(value)
        press(page, "Done")
        go("New chat")

    go("Models")
    press(page, f"Delete {REPO}")
    press(page, "Delete")
    expect(page.get_by_text("Freed")).to_be_visible()
    assert [model["repo_id"][-5:] for model in server.get("/library").json["models"]] == ["-4bit"]
    assert "is using it" in server.api("hub/remove", {"repo": server.get("/library").json["models"][0]["repo_id"]}, 409)
