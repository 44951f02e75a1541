"""The address of a model's server."""

from urllib.parse import urlsplit

from replay.errors import BadInput
from replay.secrets import mask


def check_url(url: str) -> None:
    try:
        parts = urlsplit(url)
        valid = parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
    except ValueError:
        valid = False
    if "@" in url or "?" in url or (valid and mask(parts.path) != parts.path):
        raise BadInput("an endpoint's URL is stored with the run, so it cannot hold a key. Set OPENAI_API_KEY instead.")
    if not valid:
        raise BadInput(f"{url!r} is not an endpoint's URL, such as http://localhost:8000/v1")


def base_of(url: str) -> str:
    """What the spellings of one address have in common."""
    return url.rstrip("/").removesuffix("/chat/completions")
