"""Saved chats, through their routes."""

import base64
import http.client
import json
from contextlib import closing

from support.serving import TIMEOUT


def stream(server, **body):
    with closing(http.client.HTTPConnection("127.0.0.1", server.port, timeout=TIMEOUT)) as connection:
        connection.request("POST", "/api/sessions/send", json.dumps(body))
        with connection.getresponse() as response:
            assert response.status == 200, response.read()
            yield from (json.loads(line[6:]) for line in response if line.startswith(b"data: "))


def send(server, answer=None, **body):
    """Gives the chat's id, and the messages that the turn saved."""
    events = stream(server, **body)
    chat, messages = next(events)["id"], []
    for event in events:
        if event["type"] == "approval":
            server.api("sessions/approve", {"id": chat, "call_id": event["call"]["id"], "answer": answer})
        messages += [event["message"]] if event["type"] == "message" else []
    assert event == {"type": "done"}
    return chat, messages


def saved(server, chat):
    return server.api(f"sessions/get?id={chat}")["session"]["messages"]


def texts(messages):
    return [message["content"] for message in messages]


def upload(name, data):
    return {"name": name, "base64": base64.b64encode(data).decode()}


def pdf(text):
    """One page, with the text in Helvetica."""
    content = f"BT /F1 12 Tf 72 720 Td ({text}) Tj ET"
    font = "<</Type/Font/Subtype/Type1/BaseFont/Helvetica/Encoding/WinAnsiEncoding>>"
    objects = [
        "<</Type/Catalog/Pages 2 0 R>>",
        "<</Type/Pages/Kids[3 0 R]/Count 1>>",
        f"<</Type/Page/Parent 2 0 R/MediaBox[0 0 612 792]/Contents 4 0 R/Resources<</Font<</F1 {font}>>>>>>",
        f"<</Length {len(content)}>>\nstream\n{content}\nendstream",
    ]
    body, table = "%PDF-1.4\n", "xref\n0 5\n0000000000 65535 f \n"
    for number, item in enumerate(objects, 1):
        table += f"{len(body):010} 00000 n \n"
        body += f"{number} 0 obj\n{item}\nendobj\n"
    return f"{body}{table}trailer\n<</Size 5/Root 1 0 R>>\nstartxref\n{len(body)}\n%%EOF\n".encode("cp1252")
