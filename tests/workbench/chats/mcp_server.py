"""A server of the official `mcp` package: on stdio, or with a port as its argument on Streamable HTTP."""

import os
import sys

import anyio
from mcp.server.mcpserver import MCPServer
from mcp.server.mcpserver.exceptions import ToolError

server = MCPServer("test", log_level="ERROR")


@server.tool()
def add(a: int, b: int) -> int:
    """Add two numbers."""
    return a + b


@server.tool()
def echo(text: str, times: int = 1) -> str:
    return text * times


@server.tool(name="get.env")
def variable(name: str) -> str:
    return os.environ.get(name, "unset")


@server.tool()
def fail() -> str:
    raise ToolError("out of paint")


@server.tool()
async def hang() -> str:
    await anyio.sleep_forever()


@server.tool()
def crash() -> str:
    os._exit(1)


if sys.argv[1:]:
    server.run("streamable-http", host="127.0.0.1", port=int(sys.argv[1]), json_response="json" in sys.argv)
else:
    server.run()
