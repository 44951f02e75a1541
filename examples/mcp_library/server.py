"""A small MCP server, which knows nothing of canopy-curator. It keeps its loans in memory."""

import uuid

from mcp.server import MCPServer
from mcp.server.mcpserver.exceptions import ToolError

server = MCPServer("library")
loans = {
    str(uuid.uuid4()): {"reader": reader, "title": title, "weeks": 2}
    for reader, title in [("Ana", "Emma"), ("Ana", "Ulysses"), ("Ben", "Dracula"), ("Cy", "Walden")]
}


@server.tool()
def find_loans(reader: str) -> dict:
    """A reader's loans, by their ids."""
    return {loan_id: loan for loan_id, loan in loans.items() if loan["reader"] == reader}


@server.tool()
def renew(loan_id: str) -> str:
    """Extend a loan by two weeks."""
    if loan_id not in loans:
        raise ToolError(f"there is no loan {loan_id}")
    loans[loan_id]["weeks"] += 2
    return f"Loan {loan_id} now runs for {loans[loan_id]['weeks']} weeks."


@server.resource("library://renewed")
def renewed() -> str:
    """The titles that have been renewed."""
    return ", ".join(loan["title"] for loan in loans.values() if loan["weeks"] > 2)


if __name__ == "__main__":
    server.run()
