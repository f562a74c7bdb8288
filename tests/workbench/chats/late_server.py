"""An MCP server that answers a cancelled call after all, just before the next one.

Its arguments say where ids go in a message, and which file to make once a call hangs.
"""

import json
import sys
from pathlib import Path

LONG = '}"\\' + "a" * (17 << 20)


def answer(request, result):
    members = [("jsonrpc", "2.0"), ("id", request["id"]), ("result", result)]
    print(json.dumps(dict(members if sys.argv[1] == "first" else members[::-1])), flush=True)


def reply(request, text, id_inside=0):
    answer(request, {"id": id_inside, "content": [{"type": "text", "text": text}]})


hanging = None
for request in map(json.loads, sys.stdin):
    if request["method"] == "initialize":
        answer(request, {"protocolVersion": request["params"]["protocolVersion"], "capabilities": {"tools": {}}})
    elif request["method"] == "tools/list":
        answer(request, {"tools": [{"name": n, "inputSchema": {"type": "object"}} for n in ("hang", "add", "fail")]})
    elif request["method"] == "tools/call" and request["params"]["name"] == "hang":
        hanging = request
        Path(sys.argv[2]).touch()
    elif request["method"] == "tools/call":
        if hanging:
            reply(hanging, LONG, id_inside=request["id"])
        hanging = None
        reply(request, "42" if request["params"]["name"] == "add" else LONG)
