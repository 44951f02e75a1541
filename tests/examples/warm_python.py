"""Stands in for `python SCRIPT`, without importing an agent's library anew for each episode.

`warm_python.py serve SOCKET MODULE...` imports them once. `warm_python.py SOCKET SCRIPT` has a fork of that run the
script, with the caller's streams, folder and environment.
"""

import json
import os
import socket
import sys


def serve(address, *modules):
    import gc
    import importlib
    import runpy
    import signal

    gc.disable()
    for name in modules:
        importlib.import_module(name)
    if openai := sys.modules.get("openai"):
        assert openai.AsyncOpenAI(api_key="none").responses  # Its modules load on first use, and so does this one.
        importlib.import_module("anyio._backends._asyncio")
    gc.freeze()
    gc.enable()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    with socket.create_server(address, family=socket.AF_UNIX) as server:
        print("ready", flush=True)
        while True:
            caller = server.accept()[0]
            if not os.fork():
                break
            caller.close()
    for number, stream in enumerate(socket.recv_fds(caller, 1, 3)[1]):
        os.dup2(stream, number)
    sys.argv, folder, environment = json.loads(caller.makefile().readline())
    os.chdir(folder)
    sys.path[0] = folder
    os.environ.update(environment)
    runpy.run_path(sys.argv[0], run_name="__main__")
    sys.stdout.flush()
    os._exit(0)


def run(address, *words):
    with socket.socket(socket.AF_UNIX) as server:
        server.connect(address)
        socket.send_fds(server, [b"."], [0, 1, 2])
        server.sendall(json.dumps([words, os.getcwd(), dict(os.environ)]).encode() + b"\n")  # noqa: PTH109
        server.recv(1)  # It is closed when the script has ended.


if __name__ == "__main__":
    serve(*sys.argv[2:]) if sys.argv[1] == "serve" else run(*sys.argv[1:])
