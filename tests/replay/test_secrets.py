import html
import json
from urllib.parse import quote

import pytest

from replay.secrets import mask, without_secrets

SECRET = 's3cret/"value"+0123456789'


@pytest.mark.parametrize("name", ["HF_TOKEN", "apiKey", "AWS_SECRET_ACCESS_KEY", "PGPASSWORD", "GH_PAT", "AUTH_HEADER"])
def test_a_secret_is_masked_however_it_is_escaped_or_cut(monkeypatch, name):
    monkeypatch.setenv(name, SECRET)
    forms = [SECRET, json.dumps(SECRET)[1:-1], quote(SECRET, safe=""), html.escape(SECRET), SECRET[:14], SECRET[-12:]]
    assert [mask(f"<{form}>") for form in forms] == ["<[secret]>"] * len(forms)


@pytest.mark.parametrize(
    "value",
    [
        "postgres://me:hunter2hunter2@db/x",
        "https://x.invalid/?a=1&api_key=hunter2hunter2",
        "Host=db;Password=hunter2hunter2",
    ],
)
def test_a_secret_within_another_value_is_masked(monkeypatch, value):
    monkeypatch.setenv("BACKEND", value)
    assert mask(value) == value.replace("hunter2hunter2", "[secret]")


@pytest.mark.parametrize(
    ("name", "value"),
    [("API_KEY", "only-eleven"), ("TOKENIZERS_CACHE", SECRET), ("SSH_KEY_FILE", SECRET), ("KEYBOARD_LAYOUT", SECRET)],
)
def test_other_values_stay(monkeypatch, name, value):
    monkeypatch.setenv(name, value)
    assert mask(f"It is {value}.") == f"It is {value}."


def test_another_web_token_with_the_same_header_stays(monkeypatch):
    ours, theirs = (f"eyJhbGciOiJIUzI1NiJ9.eyJzdWIiOiJ{own}.{own * 16}" for own in "ab")
    monkeypatch.setenv("SERVICE_JWT", ours)
    assert mask(f"{ours} {theirs}") == f"[secret] {theirs}"


def test_a_requests_own_keys_are_left_out_and_masked():
    kept = {"stop_token": "<|end_of_turn|>", "prompt_cache_key": "my-long-experiment", "top_k": 3}
    keys = {
        "api_key": "k",
        "headers": {"Authorization": "Bearer in-a-header-1234"},
        "base": "http://x/?key=in-a-query-1234",
    }
    assert without_secrets(kept | keys) == kept
    assert mask("in-a-header-1234 in-a-query-1234") == "[secret] [secret]"
