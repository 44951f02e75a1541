"""A class may give its tools as schemas, and its check may read the conversation."""

import json

import pytest

import curator
from curator.worlds import places_on_node
from replay.cluster.engine import ClusterEngine
from replay.cluster.placement import Timeouts, open_placement
from replay.cluster.server import NodeSetup
from replay.settings.engines import EngineSettings
from replay.worlds.tools.given_schemas import read_schemas
from replay.worlds.tools.tasks import OwnTasks
from tests.replay.cluster.conftest import Rack
from tests.replay.worlds.tools.conftest import Counting, OnceMore
from tests.replay.worlds.tools.test_fitness import check

WORLD = """
import curator


class Tally:
    @staticmethod
    def tasks():
        return [{"id": f"t{n}", "instruction": "Count to 2."} for n in range(4)]

    def __init__(self, task):
        self.task, self.count = task["id"], 0

    async def tools(self):
        step = {"type": "object", "properties": {"by": {"type": ["integer", "null"]}}, "required": ["by"]}
        add = {"name": "add", "description": f"Add to {self.task}.", "parameters": step}
        return [{"type": "function", "function": add}]

    def call(self, name, arguments):
        self.count += arguments.get("by", 1)
        return {"count": self.count}

    def check(self, reply):
        return self.count == 2
"""


@pytest.fixture
def given(project):
    def write(*changes):
        text = WORLD
        for old, new in changes:
            text = text.replace(old, new)
        (project.folder / "tally.py").write_text(text)
        return project

    return write


def test_each_task_has_the_tools_of_its_own_instance_and_arguments_are_not_validated(given):
    project, offered = given(), set()

    class Noting(Counting):
        async def reply(self, request):
            (tool,) = request.tools
            offered.add(tool["function"]["description"])
            return await super().reply(request)

    with curator.open_run(project.run, world=project.world, actor=Noting()) as run:
        played = run.collect("all")
    assert offered == {f"Add to t{n}." for n in range(4)}
    assert all(one.tools[0]["function"]["description"] == f"Add to {one.task_id}." for one in played)
    assert played[0].steps[0].output == '{"count": 1}'
    assert project.repair() == (12, 0)
    assert check(project.world) == (0, [])


def test_a_tool_that_is_not_offered_is_not_called(given):
    (played,) = given(('"name": "add"', '"name": "plus"'), ("range(4)", "range(1)")).collect()
    assert played.steps[0].output == "Error: there is no tool 'add'. The tools are: plus"


def test_schemas_join_the_methods(given):
    method = '    @curator.tool\n    def reset(self) -> None:\n        """Start again."""\n\n    def check'
    (played,) = given(("    def check", method), ("range(4)", "range(1)")).collect()
    assert [tool["function"]["name"] for tool in played.tools] == ["reset", "add"]


def test_wrong_schemas_quarantine_with_their_cause(given):
    (played,) = given(('"parameters"', '"input_schema"'), ("range(4)", "range(1)")).collect()
    assert played.verdict is None and "the schema of add has `input_schema`" in played.fault


def test_the_shape_of_the_responses_route_is_read_too():
    function = {"name": "add", "description": "Add.", "parameters": {"type": "object"}, "strict": False}
    assert read_schemas([{"type": "function", **function}]) == {"add": {"type": "function", "function": function}}


@pytest.mark.parametrize(
    ("schemas", "cause"),
    [
        (None, "must return a list"),
        (["add"], "must be like"),
        ([{"function": {"description": "Add."}}], "must be like"),
        ([{"name": "add", "parameters": "none"}], "must be a JSON schema"),
        ([{"name": "add"}] * 2, "add twice"),
    ],
)
def test_what_is_no_list_of_schemas_is_refused(schemas, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        read_schemas(schemas)


@pytest.mark.parametrize("parameters", ["reply, messages", "messages"])
def test_a_check_reads_the_whole_conversation_without_the_hint(given, parameters):
    project = given(
        ("check(self, reply)", f"check(self, {parameters})"),
        ("return self.count == 2", "return {'passed': self.count == 2, 'reason': __import__('json').dumps(messages)}"),
        ("range(4)", "range(1)"),
        ('"Count to 2."', '["Count to 2.", "Sure?"], "system": "Be exact."'),
    )
    project.collect()
    with project.open() as run:
        (row,) = run.repair(OnceMore())
    messages = json.loads(row.pairs[0].hint.reason)
    assert [(message["role"], message["content"]) for message in messages] == [
        *[("system", "Be exact."), ("user", "Count to 2.")],
        *[("assistant", ""), ("tool", '{"count": 1}'), ("assistant", ""), ("tool", '{"count": 2}')],
        *[("assistant", "Done."), ("user", "Sure?"), ("assistant", "Done.")],
    ]
    (call,) = messages[4]["tool_calls"]
    assert (call["id"], call["function"]) == (messages[5]["tool_call_id"], {"name": "add", "arguments": "{}"})


async def test_a_clusters_driver_learns_the_tools_from_the_node(given):
    settings = EngineSettings(world=given().world)
    tasks, rack = OwnTasks(settings), Rack()
    rack.join("node")
    try:
        async with open_placement(
            rack, NodeSetup(settings, tasks.facts(), places_on_node, OwnTasks), Timeouts()
        ) as nodes:
            engine = ClusterEngine(tasks, nodes)
            assert engine.task("t1").has_tools and not engine.task("t1").tools
            await (await engine.open("t1")).close()
    finally:
        await rack.close()
    assert [tool["function"]["description"] for tool in engine.task("t1").tools] == ["Add to t1."]
