import json

import psutil
import pytest

import curator
from curator import Call, Repair, Reply

pytest.importorskip("mcp")
pytestmark = pytest.mark.slow


class Librarian:
    """Without a hint, it passes the title as the loan's id."""

    name = "librarian"

    async def reply(self, request):
        results = [message.content for message in request.messages if message.role == "tool"]
        if not results:
            return Reply("", 1, calls=[Call(name="find_loans", arguments={"reader": "Ben"})])
        if len(results) == 2:
            return Reply("Done.", 1)
        loan_id = next(iter(json.loads(results[0]))) if "Guidance:" in request.messages[-1].content else "Dracula"
        return Reply("", 1, calls=[Call(name="renew", arguments={"loan_id": loan_id})])


def test_a_failure_with_an_mcp_servers_tools_is_repaired(tmp_path):
    world, settings = "examples/mcp_library/world.py:Library", {"engine.outside": "separate", "seeds": [1]}
    before = psutil.Process().children(recursive=True)
    with curator.open_run(tmp_path / "run", world=world, actor=Librarian(), settings=settings) as run:
        (failure,) = run.collect("Dracula")
        row = run.replay(failure, Repair(step_id=1, repair_hint="Use the loan's id."))
        servers = [child for child in psutil.Process().children(recursive=True) if child not in before]
    assert [tool["function"]["name"] for tool in failure.tools] == ["find_loans", "renew"]
    assert failure.steps[1].failed and "there is no loan Dracula" in failure.steps[1].output
    assert failure.verdict.reason == "renewed: nothing"
    assert [(pair.hint.passed, pair.base.passed) for pair in row.pairs] == [(True, False)] and row.drift == [0]
    assert not psutil.wait_procs(servers, timeout=30)[1]
