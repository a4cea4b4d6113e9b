"""A small MCP server. Run as a script, it serves on standard input and output."""

import base64
import os

from mcp.server.mcpserver import Image, MCPServer
from mcp.server.mcpserver.exceptions import ToolError

# One green pixel
PEAR = base64.b64decode("iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAIAAACQd1PeAAAADElEQVR4nGNg+M8AAAICAQB7CYF4AAAAAElFTkSuQmCC")
server = MCPServer("shop", log_level="CRITICAL")


@server.tool()
def price(name: str, count: int = 1) -> int:
    """Prices some items."""
    if name != "pear":
        raise ToolError(f"There is no {name}.")
    return 3 * count


@server.tool()
def picture() -> list:
    return ["A pear:", Image(data=PEAR, format="png")]


@server.tool()
def about(variable: str) -> str:
    return f"{os.getpid()} {os.environ.get(variable)}"


if __name__ == "__main__":
    server.run()
