"""Images through each API and the command. tiny-diffusion names the colour of a plain one."""

import http.server
import threading
from concurrent.futures import ThreadPoolExecutor

import anthropic
import openai
import pytest

from support.pictures import data_url, encoded, plain, saved, scene
from support.serving import CHAT, MODELS, Server, least_budget, user

QUESTION = "What colour is this image?"
COLOURS = {"red": (220, 30, 30), "green": (30, 170, 50), "blue": (30, 60, 220), "yellow": (240, 225, 40)}


def showing(*urls, text=QUESTION):
    return user([*({"type": "image_url", "image_url": {"url": url}} for url in urls), {"type": "text", "text": text}])


def of(colour, kind="PNG"):
    return data_url(plain(COLOURS[colour]), kind)


def text_of(reply):
    return reply["choices"][0]["message"]["content"]


@pytest.mark.parametrize(("colour", "kind"), list(zip(COLOURS, ["PNG", "JPEG", "WEBP", "GIF"], strict=True)))
def test_a_format_is_known_by_its_content(diffusion, colour, kind):
    url = f"data:image/bmp;base64,{encoded(plain(COLOURS[colour]), kind)}"
    assert text_of(diffusion.chat(showing(url))) == f"The image is {colour}."


def test_the_official_clients(diffusion):
    with openai.OpenAI(base_url=f"{diffusion.url}/v1", api_key="none") as client:
        parts = [{"type": "input_image", "image_url": of("green")}, {"type": "input_text", "text": QUESTION}]
        assert client.responses.create(model="m", input=user(parts)).output_text == "The image is green."
    with anthropic.Anthropic(base_url=diffusion.url, api_key="none") as client:
        source = {"type": "base64", "media_type": "image/png", "data": encoded(plain(COLOURS["red"]))}
        messages = user([{"type": "image", "source": source}, {"type": "text", "text": QUESTION}])
        reply = client.messages.create(model="m", max_tokens=64, messages=messages)
        assert reply.content[-1].text == "The image is red."
        counted = client.messages.count_tokens(model="m", messages=messages).input_tokens
        assert counted == reply.usage.input_tokens + reply.usage.cache_read_input_tokens


def test_the_prefix_cache_tells_images_apart():
    with Server("tiny-diffusion") as server:
        replies = [server.chat(showing(of(colour))) for colour in ["red", "blue", "red"]]
        assert [text_of(reply) for reply in replies] == [f"The image is {c}." for c in ["red", "blue", "red"]]
        cached = [reply["usage"]["prompt_tokens_details"]["cached_tokens"] for reply in replies]
        # <bos><|turn>user\n and the image's opening marker come before it.
        assert cached == [0, 5, replies[0]["usage"]["prompt_tokens"] - 1]
        server.check_no_page_leaked()


def test_chunks_and_neighbours_change_nothing():
    """Three images, each longer than a chunk, beside other requests' canvases."""
    messages = showing(data_url(scene(90, 40)), of("red"), data_url(scene(30, 70)))

    def logprobs(server):
        reply = server.chat(messages, logprobs=True, max_tokens=12, max_denoising_steps=1, seed=1, ignore_eos=True)
        return [token["logprob"] for token in reply["choices"][0]["logprobs"]["content"]]

    with Server("tiny-diffusion", "--device", "cpu", "--prompt-cache-bytes", 0) as server:
        whole = logprobs(server)
    with Server("tiny-diffusion", "--device", "cpu", "--prefill-step-size", 7) as server, ThreadPoolExecutor(3) as pool:
        others = [pool.submit(server.chat, "Tell me a story.") for _ in range(2)]
        assert whole and logprobs(server) == whole
        assert all(text_of(other.result()) for other in others)


def test_a_marker_in_text_is_no_image(diffusion):
    plain_count = diffusion.chat(showing(of("red"), text="a"), max_tokens=1)["usage"]["prompt_tokens"]
    marked = diffusion.chat(showing(of("red"), text="<|image|>a"), max_tokens=1)["usage"]["prompt_tokens"]
    assert marked == plain_count + 1


def test_refusals(diffusion, gemma):
    def refusal(server, *urls):
        return server.post(CHAT, {"messages": showing(*urls)}).refusal(400)

    assert refusal(diffusion, of("red"), of("red")[:-40]) == "image 2: the PNG file is cut short"
    assert "fetching is off" in refusal(diffusion, f"{diffusion.url}/health")
    assert "at most 100 images" in refusal(diffusion, *[of("red")] * 101)
    assert "no vision tower" in refusal(gemma, of("red"))


def test_the_tower_gives_way_to_pages():
    """The context takes all of this budget, so a long prompt fits only once the tower has left."""
    budget = least_budget("tiny-diffusion", "--context", 12000)
    with Server("tiny-diffusion", "--context", 12000, "--memory-budget", budget) as server:
        assert text_of(server.chat(showing(of("red")))) == "The image is red."
        long = {"prompt": [500] * 11999, "max_tokens": 1, "max_denoising_steps": 1}
        assert server.post("/v1/completions", long).status == 200
        assert text_of(server.chat(showing(of("blue")))) == "The image is blue."


class Site(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.asked.append(self.path)
        self.send_response({"/red": 200, "/large": 200, "/moved": 302, "/loop": 302}.get(self.path, 404))
        self.send_header("Location", "/red" if self.path == "/moved" else "/loop")
        self.end_headers()
        self.wfile.write(bytes((32 << 20) + 1) if self.path == "/large" else saved(plain(COLOURS["red"])))

    def log_message(self, *_):
        pass


def test_fetching():
    with http.server.HTTPServer(("127.0.0.1", 0), Site) as site:
        site.asked, url = [], f"http://127.0.0.1:{site.server_port}"
        threading.Thread(target=site.serve_forever, args=[0.01], daemon=True).start()
        with Server("tiny-diffusion", "--fetch-images", "public") as server:
            for address in [url, url.replace("127.0.0.1", "localhost")]:
                assert "not public" in server.post(CHAT, {"messages": showing(f"{address}/red")}).refusal(400)
        assert not site.asked
        with Server("tiny-diffusion", "--fetch-images", "any", no_proxy="*") as server:
            assert text_of(server.chat(showing(f"{url}/moved"))) == "The image is red."
            for path, words in [("gone", "answered 404"), ("large", "more than 32 MiB"), ("loop", "redirects")]:
                assert words in server.post(CHAT, {"messages": showing(f"{url}/{path}")}).refusal(400)
        site.shutdown()


def test_the_command(gesso, tmp_path):
    model, file = MODELS / "tiny-diffusion-4bit", tmp_path / "photo.png"
    file.write_bytes(saved(plain(COLOURS["yellow"]), "JPEG"))
    assert gesso.run("generate", model, QUESTION, "--image", file, "--json").json["text"] == "The image is yellow."
    file.write_bytes(file.read_bytes()[:-30])
    assert gesso.fails("generate", model, QUESTION, "--image", file) == f"gesso: {file}: the JPEG file is cut short"
