"""Working the page as a user does."""

from playwright.sync_api import expect


def press(page, name):
    page.get_by_role("button", name=name, exact=True).last.click()


def message_box(page):
    return page.get_by_label("Message", exact=True)


def say(page, text):
    message_box(page).fill(text)
    expect(page.get_by_label("Send", exact=True)).to_be_visible()
    expect(page.get_by_label("Send", exact=True)).to_be_enabled()
    message_box(page).press("Enter")
    expect(message_box(page)).to_have_value("")


def last_reply(page):
    expect(page.get_by_label("Stop", exact=True)).to_be_hidden()
    return page.get_by_label("Reply", exact=True).last


def attach(page, button, files):
    with page.expect_file_chooser() as chooser:
        press(page, button)
    chooser.value.set_files([{"name": name, "mimeType": "", "buffer": data} for name, data in files.items()])
