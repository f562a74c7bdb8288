"""The routes that find, fetch, switch and clean up models."""

import stat
import threading
from concurrent.futures import ThreadPoolExecutor

from support.hub import REPO, TOKEN, Reply, contents, tokens
from support.serving import CHAT, COMPLETIONS, ENDLESS, MODELS, Workbench, eventually, receive, recorded_cases


def downloads(server):
    return server.get("/downloads").json["downloads"]


def download(server, repo=REPO):
    assert server.api("hub/download", {"repo": repo}) == {"repo": repo, "started": True}
    return eventually(lambda: (last := downloads(server)[-1])["state"] != "active" and last)


def test_from_no_model_to_serving_one(gesso, hub):
    hub.files = contents(MODELS / "tiny-gemma4")
    size, go_on = sum(map(len, hub.files.values())), threading.Event()
    hub.store.script("safetensors", lambda reply: go_on.wait(120) and reply)
    with Workbench(gesso, None, "--device", "cpu") as server:
        assert server.get("/library").json == {"models": []}
        assert "no model" in server.post(COMPLETIONS, ENDLESS).refusal(503)
        assert "download it first" in server.api("hub/serve", {"model": REPO}, 404)
        found = {"id": REPO, "downloads": 7, "likes": 2, "size_estimate": None}
        assert server.api("hub/search?q=a%26b") == {"offline": False, "results": [found]}
        assert "search=a%26b&filter=safetensors" in hub.front.requests[0].path

        server.api("hub/download", {"repo": REPO})
        eventually(lambda: hub.store.requests)
        assert "downloading already" in server.api("hub/download", {"repo": REPO}, 409)
        assert "is using it" in gesso.fails("rm", REPO)
        (active,) = downloads(server)
        assert (active["state"], active["finishedAt"]) == ("active", None) and active["receivedBytes"] < size
        assert server.api("hub/local") == {"models": []}
        go_on.set()
        done = eventually(lambda: (row := downloads(server)[0])["state"] != "active" and row)
        assert done.items() >= {"state": "done", "receivedBytes": size, "filesDone": len(hub.files)}.items()

        assert server.api("hub/serve", {"model": "mode"}) == {"model": REPO}
        case = next(iter(recorded_cases("tiny-gemma4").values()))
        reply = server.post(CHAT, case.chat).json
        assert (reply["model"], reply["choices"][0]["message"]["content"]) == (REPO, case.content)
        (row,) = server.get("/library").json["models"]
        assert row["serving"] and row["assessment"]["fits"]
        fit = server.get("/fit").json
        assert fit["context_tokens"] == fit["report"]["max_safe_context"] == row["assessment"]["max_safe_context"]
        assert server.get(f"/fit?model={REPO}").json == fit
        server.get("/fit?model=absent").refusal(404)


def test_gc_and_rm_spare_the_served_model(gesso, hub):
    hub.files = contents(MODELS / "tiny-gemma4") | {"README.md": b"old"}
    with Workbench(gesso) as server:
        download(server)
        server.api("hub/serve", {"model": REPO})
        hub.files["README.md"] = b"new"
        download(server)
        assert server.api("gc/plan") == {"superseded": [], "reclaim_bytes": 0}
        assert gesso.run("gc", "--force", "--json").json["snapshots"] == 0
        assert "is using it" in gesso.fails("rm", REPO)

        server.api("hub/serve", {"model": REPO})
        for body in [{}, {"yes": 1}, {"yes": True, "force": True}]:
            server.api("gc/execute", body, 400)
        assert server.api("gc/plan")["reclaim_bytes"] == 3
        assert server.api("gc/execute", {"yes": True}) == {"snapshots": 1, "blobs": 1, "reclaimed_bytes": 3}


def test_the_token_is_saved_used_and_never_shown(gesso, hub, tmp_path):
    hub.files = {"model.safetensors": b"weights"}
    with Workbench(gesso) as server:
        assert server.api("settings/hf-token") == {"hasToken": False}
        for token in ["", " ", f"{TOKEN}\r\nX: y", f"{TOKEN}\0", f"{TOKEN} x", 7]:
            assert TOKEN not in server.api("settings/hf-token", {"token": token}, 400)
        assert TOKEN not in server.post("/api/settings/hf-token", f'{{"token": "{TOKEN}').text
        assert server.api("settings/hf-token", {"token": TOKEN}) == {}
        assert server.api("settings/hf-token") == {"hasToken": True}
        assert stat.S_IMODE((tmp_path / "home" / "hf-token").stat().st_mode) == 0o600

        assert download(server)["state"] == "done"
        assert tokens(hub.front) == {f"Bearer {TOKEN}"} and tokens(hub.store) == {None}
        hub.front.script("", *[Reply(401, TOKEN.encode())] * 7)
        for n in range(6):
            assert "gated, private or absent" in download(server, f"a/m{n}")["error"]
        assert [row["repoId"] for row in downloads(server)] == [f"a/m{n}" for n in range(1, 6)]
        failed = server.api("hub/search?q=x")
        assert failed["offline"] and failed["results"] == []
        assert TOKEN not in str([failed, downloads(server), server.log])


def test_bad_calls_and_foreign_pages_are_refused(gesso):
    with Workbench(gesso, None, "--admin-key", "key") as server:
        key = {"Authorization": "Bearer key"}
        for path in ["/library", "/downloads", "/fit", "/api/gc/plan", "/api/jobs", "/api/settings/hf-token"]:
            assert server.get(path).status == 401
            for foreign in [{"Origin": "https://site.example"}, {"Sec-Fetch-Site": "cross-site"}]:
                assert server.get(path, key | foreign).status == 403
        assert server.get("/api/hub/search?q=", key).status == 400
        for body in [{}, {"repo": "../x"}, {"repo": "a/b", "revision": "../x"}, {"repo": 1}]:
            assert server.post("/api/hub/download", body, key).status == 400
        assert server.get("/downloads", key).json == {"downloads": []}


def test_a_switch_waits_for_replies_and_new_requests_wait_for_it(gesso):
    with Workbench(gesso, "tiny-gemma4", "--model-name", "first", "--drain-timeout", 600) as server:
        running, second = server.send(COMPLETIONS, ENDLESS), str(MODELS / "tiny-gemma4")
        server.wait_for(requests_running=1)
        switch = server.send("/api/hub/serve", {"model": second})
        eventually(lambda: server.get("/ready").json["status"] == "switching")
        server.api("hub/serve", {"model": str(MODELS / "tiny-diffusion")}, 409)
        waiting = server.send(COMPLETIONS, {"prompt": "Hi", "max_tokens": 1})
        running.close()
        assert receive(switch).json["model"] == receive(waiting).json["model"] == "tiny-gemma4"


def test_switching_under_load_loses_no_request(gesso):
    names = ["tiny-diffusion-4bit", "tiny-gemma4"]
    stop, served = threading.Event(), []

    def keep_asking(streamed):
        while not stop.is_set():
            answer = server.post(COMPLETIONS, ENDLESS | {"max_tokens": 4, "max_denoising_steps": 1, "stream": streamed})
            assert answer.status == 200, answer.text
            last = answer.events[-1] if streamed else answer.json
            assert last["choices"][0]["finish_reason"] == "length"
            served.append(last["model"])

    with Workbench(gesso, "tiny-gemma4", "--threads", 1) as server, ThreadPoolExecutor(6) as pool:
        clients = [pool.submit(keep_asking, streamed) for streamed in [True, False] * 3]
        try:
            for name in names * 4:
                server.api("hub/serve", {"model": str(MODELS / name)})
                eventually(lambda name=name: served[-6:] == [name] * 6 or any(client.done() for client in clients))
        finally:
            stop.set()
        for client in clients:
            client.result()
        server.check_no_page_leaked()
    assert len(served) >= 6 * 8
