"""The page changes and loses nothing: what a reply says, its versions, a long chat, files, and the chat's model."""

import json
import re
import sys
from pathlib import Path

from playwright.sync_api import expect

from support.chats import pdf
from support.command import ROOT
from support.hub import REPO, contents
from support.page import attach, last_reply, press, say
from support.puppet import call, write_puppet

AS_WRITTEN = [
    "2*x*z and a**2 + b**2 and (a+b)*(c+d)*e",
    "(*p)*(*q) and 2 * 3 * 4 and x[i]*y[i]*2",
    "3~5 days or 7~9 days",
    "__init__ calls snake_case_name(*args, **kwargs) on src/*/a/*.c",
    r"C:\Users\.config and \\server and \{1\} and ^\d+\.\d+",
    "It costs $5 and $10, in $HOME/$USER, or US$3 to US$4",
    "&lt; and &copy; and AT&T",
    "[1]: http://127.0.0.1:1/source",
    r"$\nosuchcommand{x}_1 * y * z$",
    "| a |\n|---|\n| 1 | 2 |",
    "x\n=\ny",
]
FORMULAS = [r"a_1 * b_2 * \{c\}", r"\vec{x} < 5\%", "\na \\\\\n- b\n\n= c\n", r"\frac{1}{2}", "x^2"]
RENDERED = r"""*it* **bold** ***both*** _under_ ~~gone~~ 这是**重点**内容 \*star\*

So $a_1 * b_2 * \{c\}$ and \(\vec{x} < 5%\):
$$
a \\
- b

= c
$$
\[\frac{1}{2}\]

2019. one
2021. two

| f |
|---|
| $x^2$ |

```python
def f(): return "<img src=x>"  # $a$
```"""
HOSTILE = (
    r"$\href{javascript:alert(1)}{a} \includegraphics{http://127.0.0.1:1/a} \htmlStyle{position:fixed}{<img src=x>}$"
)
MARKUP = "<img src=x onerror='window.pwned = 1'>"

ROOM_FOR_NUMBER = """(list, number) => {
  const style = getComputedStyle(list), pen = document.createElement("canvas").getContext("2d");
  pen.font = style.font;
  return pen.measureText(number).width <= parseFloat(style.paddingInlineStart);
}"""
READ = """async (texts) => {
  const { markdown } = await import("./web/lib/markdown.js");
  return texts.map((text) => document.body.appendChild(markdown(text)).innerText.trim());
}"""


def test_a_reply_is_rendered_and_the_rest_stays_as_written(open_page, tmp_path):
    page, _ = open_page(write_puppet(tmp_path / "puppet", {"Show.": RENDERED, "Attack.": HOSTILE}))
    say(page, "Show.")
    prose = last_reply(page).locator(".prose")
    expect(prose.locator(".katex")).to_have_count(5)
    assert prose.locator("annotation").all_text_contents() == FORMULAS
    expect(prose.locator(".katex-display")).to_have_count(2)
    expect(prose.locator("em")).to_have_text(["it", "both", "under"])
    expect(prose.locator("strong")).to_have_text(["bold", "both", "重点"])
    expect(prose.locator("del")).to_have_text("gone")
    expect(prose).to_contain_text("内容 *star*")
    assert prose.locator("li").evaluate_all("items => items.map((item) => item.value)") == [2019, 2021]
    assert prose.locator("ol").evaluate(ROOM_FOR_NUMBER, "2021. ")
    expect(prose.locator(".hljs-string")).to_have_text('"<img src=x>"')
    expect(prose.locator("pre")).to_have_text('def f(): return "<img src=x>"  # $a$')
    assert page.evaluate("document.fonts.load('1em KaTeX_Main').then((fonts) => fonts.length)")

    say(page, "Attack.")
    expect(last_reply(page).locator(".katex")).to_have_count(1)
    assert page.locator(".messages").locator("a, img, [style*=fixed]").count() == 0
    assert page.evaluate(READ, AS_WRITTEN) == AS_WRITTEN


def test_versions_files_export_import_and_a_full_context(open_page, tmp_path):
    puppet = write_puppet(tmp_path / "puppet", {"A": "Reply to A", "B": "Reply to B"})
    page, _ = open_page(puppet, "--context", 400, "--temperature", 0.25)
    press(page, "Chat settings")
    expect(page.get_by_label("Temperature")).to_have_value("0.25")
    expect(page.get_by_label("Top-p")).to_have_value("1")
    press(page, "Done")
    say(page, "A")
    last_reply(page)
    press(page, "Regenerate")
    expect(last_reply(page).locator(".versions")).to_have_text("2 / 2")
    press(page, "Edit")
    page.get_by_label("Edit your message").fill("B")
    press(page, "Send again")
    expect(last_reply(page)).to_contain_text("Reply to B")
    expect(page.locator(".status")).to_have_text("10 of 400 tokens of context")  # "user: B\n", the cue and the reply
    press(page, "Show the previous version")
    expect(page.locator(".versions")).to_have_text(["1 / 2", "2 / 2"])
    page.reload()
    expect(last_reply(page)).to_contain_text("Reply to A")

    attach(page, "Attach files", {"<b>.html": MARKUP.encode(), "b.pdf": pdf("Opens at nine"), "c.txt": b"c"})
    press(page, "Remove c.txt")
    say(page, "Sum up.")
    expect(page.locator(".file")).to_have_text([f"<b>.html{MARKUP}", "b.pdfOpens at nine"])
    last_reply(page)
    say(page, "x" * 200)
    expect(page.get_by_role("note")).to_contain_text("The 4 messages above no longer fit")
    expect(page.locator(".left-out")).to_have_count(4)

    files = {}
    press(page, "Export")
    for kind in ["Markdown", "JSON"]:
        with page.expect_download() as download:
            press(page, kind)
        files[kind] = Path(download.value.path()).read_bytes()
        assert all(text in files[kind] for text in [b"Reply to A", b"Reply to B", b"Opens at nine"])
    press(page, "Done")
    original = page.url
    attach(page, "Import chats", {"chat.json": files["JSON"]})
    expect(page).not_to_have_url(original)
    expect(page.locator(".versions")).to_have_text(["1 / 2", "2 / 2"])
    expect(page.locator(".message")).to_have_count(6)
    assert page.locator(".messages img").count() == 0


def test_each_chat_keeps_its_model_and_a_new_one_takes_the_last(open_page, gesso, hub, tmp_path):
    hub.files = contents(write_puppet(tmp_path / "second", {"Who?": "The second."}))
    gesso.run("get", REPO)
    page, _ = open_page(write_puppet(tmp_path / "first", {"Who?": "The first."}))
    picker = page.get_by_label("Model", exact=True)
    say(page, "Who?")
    expect(last_reply(page)).to_contain_text(re.compile(r"The first\..*first · ", re.S))
    with_first = page.url
    page.get_by_role("link", name="New chat").click()
    expect(page.get_by_text("A blank canvas")).to_be_visible()
    picker.select_option(REPO)
    press(page, "Load")
    expect(page.locator(".served")).to_have_attribute("title", REPO)
    say(page, "Who?")
    expect(last_reply(page)).to_contain_text("The second.")

    page.goto(with_first)
    expect(page.locator(".status")).to_contain_text("This chat was with first.")
    press(page, "Load first")
    press(page, "Load")
    expect(picker).to_have_value("first")
    say(page, "Who?")
    expect(page.locator(".assistant .prose")).to_have_text(["The first."] * 2)
    assert page.evaluate("localStorage['gesso.model']") == json.dumps(str(tmp_path / "first"))


def test_an_mcp_tool_is_approved_and_its_result_stays_text(open_page, tmp_path):
    entry = {"command": sys.executable, "args": [str(ROOT / "tests/workbench/chats/mcp_server.py")]}
    (tmp_path / "mcp.json").write_text(json.dumps({"mcpServers": {"t": entry}}))
    puppet = write_puppet(tmp_path / "puppet", {"Echo.": call("t__echo", text=MARKUP)})
    page, _ = open_page(puppet, "--mcp-config", tmp_path / "mcp.json")
    say(page, "Echo.")
    press(page, "Allow")
    expect(page.locator(".call pre")).to_have_text(MARKUP)
    assert page.locator(".messages img").count() == 0


def test_the_setup_that_a_browser_kept_goes_to_the_next_new_chat(open_page, tmp_path):
    page, server = open_page(write_puppet(tmp_path / "puppet", {"A": "Reply to A"}))
    curve = [{"x_pct": 1, "y_pct": 1}, {"x_pct": 100, "y_pct": 100}]
    fields = {"temperature": "0.25", "top_k": "", "diffusion_sampler": "entropy-bound"}
    kept = {"fields": fields, "system": "Be brief.", "think": True, "useCurve": True, "curve": curve}
    page.evaluate("(text) => localStorage['gesso.settings'] = text", json.dumps(kept))
    chats = []
    for _ in range(2):
        page.goto(server.url)
        say(page, "A")
        expect(last_reply(page)).to_contain_text("Reply to A")
        chats.append(server.api(f"sessions/get?id={page.url.rpartition('/')[2]}")["session"])
    first, second = chats
    own = {"temperature": 0.25, "diffusion_sampler": "entropy-bound", "curve": {"points": curve}}
    assert first["system"] == "Be brief." and first["settings"] == second["settings"] | own | {"enable_thinking": True}
    assert not second.get("system") and set(second["settings"]) == {"model", "enable_thinking"}
