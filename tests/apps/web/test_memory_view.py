"""The page's Memory view."""

from playwright.sync_api import expect

from support.wiki import STARTER, Wiki

MARKUP = '<img src=x onerror="document.title=1"> [[javascript:alert(1)|<b>bold</b>]] `[[Code]]`'


def test_the_wiki_from_creation_to_a_diff(open_page, gesso):
    page, _ = open_page("tiny-gemma4", at="#/memory")
    page.get_by_role("button", name="Create the wiki").click()
    expect(page.get_by_text("No articles yet")).to_be_visible()

    wiki = Wiki(gesso)
    wiki.write("Sourdough_Starter", STARTER)
    wiki.write("Rye_Flour", f"# Rye Flour\n\nIt feeds the levain.\n\n{MARKUP}\n")
    page.get_by_role("button", name="Synthesize").click()
    expect(page.get_by_role("log")).to_contain_text("linked Rye_Flour")
    expect(page.get_by_role("link", name="Rye Flour")).to_be_visible()
    wiki.say("2026-04-01", "Hello")
    page.get_by_role("button", name="Count what waits").click()
    expect(page.get_by_text("1 chunk of 1 chat to read")).to_be_visible()

    page.get_by_label("Search the wiki").fill("daily")
    page.keyboard.press("Enter")
    page.get_by_role("link", name="The user feeds it daily with rye flour.").click()
    expect(page.get_by_role("heading", level=1)).to_have_text("Sourdough Starter")
    article = page.get_by_role("article")
    for words in ["starter, levain", "1. conv:3f9a12bc (2026-03-02, chat)", "no [[Oven]]"]:
        expect(article).to_contain_text(words)

    article.get_by_role("link", name="rye flour", exact=True).click()
    expect(page.get_by_role("heading", level=1)).to_have_text("Rye Flour")
    expect(article).to_contain_text('<img src=x onerror="document.title=1"> <b>bold</b> [[Code]]')
    assert article.locator("img, b, a:not([href^='#/memory/'])").count() == 0
    expect(page.locator("section", has_text="Linked from").get_by_role("link")).to_have_text("Sourdough Starter")
    page.get_by_text("Link articles").click()
    expect(page.locator(".diff del")).to_have_text("-It feeds the levain.")
    expect(page.locator(".diff ins").first).to_have_text("+It feeds the [[Sourdough_Starter|levain]].")
    page.set_viewport_size({"width": 360, "height": 700})
    assert page.evaluate("[...document.querySelectorAll('html, main')].every((e) => e.scrollWidth <= e.clientWidth)")
