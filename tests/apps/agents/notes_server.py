"""An MCP server on standard input, with one tool that writes to the file named by its argument."""

import json
import sys
from pathlib import Path

SCHEMA = {"type": "object", "properties": {"text": {"type": "string"}}}
TOOL = {"name": "write_note", "description": "Write a note.", "inputSchema": SCHEMA}


def result_of(method, parameters):
    if method == "initialize":
        about = {"name": "notes", "version": "1"}
        return {"protocolVersion": parameters["protocolVersion"], "capabilities": {"tools": {}}, "serverInfo": about}
    if method == "tools/call":
        Path(sys.argv[1]).write_text(parameters["arguments"]["text"])
        return {"content": [{"type": "text", "text": "Noted."}]}
    return {"tools": [TOOL]} if method == "tools/list" else {}


for request in map(json.loads, sys.stdin):
    if "id" in request:
        result = result_of(request["method"], request.get("params"))
        print(json.dumps({"jsonrpc": "2.0", "id": request["id"], "result": result}), flush=True)
