"""A server with a prefix cache, from the order of the requests to what the commands show."""

import json
import time
from os.path import commonprefix

import pytest

from benchmarks.rig import Raw, serve_chat
from replay.endpoints.dialects import cached_tokens
from replay.store.run import read_run
from tests.curator.commands.test_servers import SHOP, Server


class Caching(Server):
    """A character is a token. As with a real server, a prompt is in the cache only once it has been read."""

    def __init__(self, reports=True):
        super().__init__()
        self.reports, self.prompts, self.found = reports, [], []

    def __call__(self, request):
        answer = super().__call__(request)
        if "tools" not in request:
            return answer
        prompt = "".join(map(json.dumps, [request["tools"], *request["messages"]]))
        cached = max((len(commonprefix([prompt, known])) for known in list(self.prompts)), default=0)
        time.sleep(0.03)
        self.prompts.append(prompt)
        self.found.append(cached)
        body = {"choices": [{"message": {"content": answer}}]} if isinstance(answer, str) else json.loads(answer.body)
        body["usage"] = {"prompt_tokens": len(prompt), "completion_tokens": 5}
        body["usage"]["prompt_tokens_details"] = {"cached_tokens": cached} if self.reports else None
        return Raw(200, json.dumps(body))


@pytest.mark.parametrize("reports", [True, False])
def test_only_a_checkpoints_first_request_misses_the_cache(invoke, tmp_path, reports):
    server, run = Caching(reports), tmp_path / "run"
    with serve_chat(server) as url:
        invoke("collect", "--world", SHOP, "--tasks", "Ana", "--actor", "m", "--actor-url", url, "--out", run)
        collected, checkpoint = sum(server.found), len(server.prompts[1])
        server.prompts.clear()
        server.found.clear()
        repair = ["repair", run, "--curator", "c", "--curator-url", url]
        invoke(*repair, "--no-replay")
        foreseen = json.loads(invoke(*repair, "--dry-run", "--json").stdout)["estimate"]["actor"]
        assert ("cached" in invoke(*repair, "--dry-run").stdout) == reports
        used = json.loads(invoke(*repair, "--json").stdout)["usage"]["actor"]
    assert server.found[0] == 0 and min(server.found[1:]) >= checkpoint
    assert foreseen.get("cached_tokens", 0) == 5 * checkpoint * reports
    assert used.get("cached_tokens", 0) == sum(server.found) * reports
    with read_run(run) as stored:
        assert stored.header.usage["actor"].cached_tokens == (collected + sum(server.found)) * reports
        firsts = sorted(branch.steps[0].cached_tokens for branch in stored.branches)
        assert [cached >= checkpoint for cached in firsts] == [False] + [reports] * 5
        assert {(pair.hint.passed, pair.base.passed) for row in stored.rows for pair in row.pairs} == {(True, False)}


@pytest.mark.parametrize(
    ("fields", "cached"),
    [
        ({"usage": {"prompt_cache_hit_tokens": 64, "prompt_cache_miss_tokens": 90}}, 64),
        ({"usage": {"cache_read_input_tokens": 64, "prompt_tokens_details": {"cached_tokens": 64}}}, 64),
        ({"usage": {"cache_creation_input_tokens": 64, "cached_tokens": None}}, 0),
        ({"usage": None, "timings": {"cache_n": 64}}, 64),
        ({"usage": {"cached_tokens": -1, "prompt_tokens_details": "none"}}, 0),
    ],
)
def test_cached_tokens_are_read_under_each_providers_name(fields, cached):
    assert cached_tokens(fields) == cached
