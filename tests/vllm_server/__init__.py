"""A loopback stand-in for `vllm serve` 0.35: a real small model behind vLLM's routes, refusals and traps.

    with serve(["adapters/actor", "--port", "0", "--dtype", "float32"], {"VLLM_SERVER_DEV_MODE": "1"}) as server:
        server.fake("/collective_rpc", 200, {"results": [None]})  # Claims a reload and does nothing.
        server.fake("/v1/completions", 503, times=1)
        ...  # Talk to server.url, then read server.requests.

It is stricter than vLLM, which ignores unknown fields and pads an adapter that is too narrow: both are errors
here, as is any flag or field that it does not implement. Where vLLM's engine would die and its server exit,
this one stays up and answers 500.
One engine stands for all data-parallel ranks, and it listens on 127.0.0.1 whatever `--host` says.
"""

from .arguments import parse
from .server import Server, serve

__all__ = ["Server", "parse", "serve"]
