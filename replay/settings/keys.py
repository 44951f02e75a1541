"""Which server gets a key.

A key belongs to the host that it is known to be for, or else to the first that takes it. It goes to another only if
the user names its variable for that one.
A run folder may be a stranger's, so an address or a variable that only a folder names gets none.
"""

import os
from collections.abc import Mapping
from contextlib import suppress
from ipaddress import ip_address
from urllib.parse import urlsplit

from replay.given import remember_given, was_given

USUAL_VARIABLE = "OPENAI_API_KEY"
KEY_SETTINGS = {"url": "api_key_env", "vllm": "api_key_env", "side_url": "side_api_key_env"}
"""For each setting that is a server's address, the one that names its key's variable."""
_in_folders: set[str] = set()
"""The addresses and the variables that this process has read from folders."""
_first_hosts: dict[tuple[str, ...], str] = {}
"""For each key that no host has taken yet, the one that is about to be offered it."""


def note_folder(settings: Mapping[str, object]) -> None:
    for name, value in settings.items():
        if isinstance(value, Mapping):
            note_folder(value)
        elif name in KEY_SETTINGS:
            _in_folders.add(_origin_of(str(value)))
        elif name in KEY_SETTINGS.values() and value != USUAL_VARIABLE:
            _in_folders.add(str(value))


def note_address(url: str) -> None:
    """The user gave this address."""
    if not _is_loopback(url):
        remember_given("address", _origin_of(url))


def note_variable(variable: str, url: str) -> None:
    """The user named this variable for this server."""
    remember_given("variable", variable, _origin_of(url))


def is_strange(url: str) -> bool:
    """Whether a folder names this address, and the user never gave it."""
    return _origin_of(url) in _in_folders and not _is_loopback(url) and not was_given("address", _origin_of(url))


class Key:
    """The key in `variable`, for the server at `url`. `value` is empty if it is withheld."""

    def __init__(self, variable: str, url: str) -> None:
        self._variable, self._url, self._host = variable, url, _host_of(url)
        self._secret = os.environ.get(variable, "").strip()
        # A server on this machine is no provider, so it does not take a key away from one.
        self._slot = ("key", self._secret, "loopback" if _is_loopback(url) else "remote")
        self.withheld = self._why_withheld() if self._secret else ""
        self.value = "" if self.withheld else self._secret

    def taken(self) -> None:
        """The server has answered a request that had the key."""
        if self.value:
            remember_given(*self._slot)
            remember_given(*self._slot, self._host)
            note_address(self._url)

    def release(self) -> None:
        """A host that never took the key, such as a mistyped one, has no claim on it."""
        if _first_hosts.get(self._slot) == self._host:
            del _first_hosts[self._slot]

    def _why_withheld(self) -> str:
        variable, url = self._variable, self._url
        naming = f"If it is meant for this server, add --set ROLE.api_key_env={variable}, with actor or curator as ROLE"
        if is_strange(url):
            return f"only a stored folder names this address. If you trust it, give {url} once on the command line"
        if was_given(*self._slot, self._host):
            return ""
        homes = self._homes()
        if not was_given("variable", variable, _origin_of(url)) and self._host not in homes:
            if variable in _in_folders and not _is_loopback(url):
                return f"only a stored folder names that variable. {naming}"
            if homes or was_given(*self._slot) or _first_hosts.get(self._slot, self._host) != self._host:
                return f"it belongs to another host. {naming}. Or name another variable in that way"
        _first_hosts.setdefault(self._slot, self._host)
        return ""

    def _homes(self) -> set[str]:
        """The hosts that the key's own form names, or the variable that OpenAI's client reads beside it.

        A server on this machine competes only with others here, and a provider only with providers.
        """
        issued = "https://api.openai.com" if self._secret.startswith(("sk-proj-", "sk-svcacct-")) else ""
        urls = (issued, os.environ.get("OPENAI_BASE_URL", "")) if self._variable == USUAL_VARIABLE else ()
        return {_host_of(url) for url in urls if _is_loopback(url) == _is_loopback(self._url)} - {""}


def _host_of(url: str) -> str:
    with suppress(ValueError):
        host = urlsplit(url).hostname or ""
        return "127.0.0.1" if host in ("localhost", "::1", "0.0.0.0") else host
    return ""


def _origin_of(url: str) -> str:
    """Its scheme, host and port."""
    with suppress(ValueError):
        return "://".join(urlsplit(url.lower())[:2])
    return url


def _is_loopback(url: str) -> bool:
    with suppress(ValueError):
        return ip_address(_host_of(url)).is_loopback
    return False
