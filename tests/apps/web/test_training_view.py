"""Teaching a model from the page: a dataset, the job with its chart, and the adapter in a chat."""

import re

import pytest
from playwright.sync_api import expect

from support.chats import upload
from support.hub import REPO, contents
from support.page import attach, last_reply, press, say
from support.serving import MODELS
from support.training import ANSWER, QUESTION, SMOLLM2


def test_a_model_is_taught_from_the_page(open_page, gesso, hub):
    hub.files = contents(MODELS / "tiny-diffusion")
    folder = gesso.run("get", REPO, "--json").json["path"]
    teach_from_the_page(*open_page(folder, at="#/jobs"), REPO, {"Steps": 40, "Learning rate": 0.001})


@pytest.mark.slow
def test_smollm2_is_taught_from_the_page(open_page, gesso, online_gesso, hub_model):
    folder = hub_model(SMOLLM2)
    gesso.env["HF_HUB_CACHE"] = online_gesso.env["HF_HUB_CACHE"]
    teach_from_the_page(*open_page(folder, at="#/jobs"), SMOLLM2, {"Steps": 20, "Learning rate": 0.002})


def teach_from_the_page(page, server, model, options):
    page.get_by_label("Template").select_option("sft_qa_pairs")
    page.locator("form", has_text="Build the dataset").locator("textarea").fill(f"Q: {QUESTION}\nA: {ANSWER}\n\n" * 2)
    press(page, "Build the dataset")
    expect(page.get_by_text("Saved in")).to_be_visible()
    page.get_by_role("link", name="All jobs").click()
    page.get_by_label("Base model").select_option(model)
    expect(page.get_by_label("LoRA scale")).to_have_value("8" if model == REPO else "1")
    page.get_by_label("Data folder").dispatch_event("change")
    expect(page.get_by_text("1 messages rows to train on, and 1 to validate with")).to_be_visible()
    for label, value in options.items():
        page.get_by_label(label, exact=True).fill(str(value))
    press(page, "Train")
    expect(page.get_by_text("Use the adapter")).to_be_visible()
    expect(page.locator(".chart figcaption").first).to_have_text(re.compile(r"^losstrain \d.*val \d"))

    page.get_by_label("A question").fill(QUESTION)
    press(page, "Compare")
    expect(page.get_by_label("Base model")).to_contain_text("Paris")
    expect(page.get_by_label("With the adapter")).to_contain_text(ANSWER)
    trained = page.url
    press(page, "Serve and chat")
    expect(page.get_by_text("Adapter: finetune-")).to_be_visible()

    (adapter,) = server.get("/v1/adapters/available").json["adapters"]
    for choice, reply in [(adapter["id"], ANSWER), ("none", "Paris")]:
        page.goto(server.url)
        press(page, "Chat settings")
        page.get_by_label("Temperature").fill("0")
        page.get_by_label("Adapter").select_option(choice)
        press(page, "Done")
        say(page, QUESTION)
        expect(last_reply(page)).to_contain_text(reply)

    page.goto(trained)
    press(page, "Fuse into a new model")
    expect(page.get_by_label("Log")).to_contain_text("of the adapter's change")
    press(page, "Serve and chat")
    press(page, "Load")
    expect(page.get_by_label("Model", exact=True)).to_have_value(re.compile("-fused-"))
    press(page, "Chat settings")
    page.get_by_label("Temperature").fill("0")
    press(page, "Done")
    say(page, QUESTION)
    expect(last_reply(page)).to_contain_text(re.compile(f"{ANSWER}.*-fused-", re.S))


def test_a_file_is_uploaded_and_a_cancelled_job_resumed(open_page):
    page, server = open_page(MODELS / "tiny-gemma4", at="#/jobs")
    page.get_by_label("Template").select_option("format_conversion")
    table = f"Question;Answer\r\n{QUESTION};{ANSWER}\r\n".encode("utf-16")
    page.get_by_label("Or a file").set_input_files({"name": "faq.csv", "mimeType": "text/csv", "buffer": table})
    press(page, "Build the dataset")
    expect(page.get_by_label("Log")).to_contain_text("read faq.csv: 1 row of CSV")
    expect(page.get_by_text("Saved in")).to_be_visible()

    request = {"model_dir": str(MODELS / "tiny-gemma4"), "data_dir": page.locator("p code").inner_text()}
    job = server.post("/api/finetune/submit", request | {"iters": 10**6}).json["job_id"]
    page.goto(f"{server.url}/#/jobs/{job}")
    expect(page.locator(".chart").first).to_be_visible()
    expect(page.get_by_role("timer")).to_have_text(re.compile(r"About [\d.,]+ (minute|hour)s left"))
    press(page, "Cancel the job")
    press(page, "Resume the job")
    expect(page.get_by_label("Log")).to_contain_text("resuming after step")


def test_training_data_is_uploaded_and_previewed(open_page, gesso, hub):
    hub.files = contents(MODELS / "tiny-gemma4")
    gesso.run("get", REPO)
    page, server = open_page(at="#/jobs")
    expect(page.get_by_label("LoRA rank")).to_have_value("8")
    expect(page.get_by_label("Learning rate")).to_have_value("0.0002")
    page.get_by_label("Method").select_option("dpo")
    expect(page.get_by_label("Learning rate")).to_have_value("0.00005")
    attach(page, "Upload", {"faq.csv": "Question;Answer\r\n<b>Où?</b>;Ici\r\n".encode("utf-16")})
    expect(page.locator(".example > *")).to_have_text(["user", "<b>Où?</b>", "assistant", "Ici"])
    assert "no folder" in server.api("finetune/upload", upload("../a.csv", b""), 400)
