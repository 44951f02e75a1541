"""The process that is Ray's driver. It passes requests on to the nodes' servers, until its socket closes."""

import asyncio
import os
import re
import socket
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from replay.cluster.address import LOCAL
from replay.cluster.frames import receive, send
from replay.cluster.guards import EVERYWHERE, guard_own_cluster
from replay.cluster.protocols import Machine, ServerLost
from replay.cluster.server import Server
from replay.errors import Fatal
from replay.worlds.scratch import scratch_folder

_STOP_SECONDS = 10
_CALLS_AT_ONCE = 100_000
_STORE_BYTES = 256 * 2**20
_LONGEST_TEMPORARY = 16
"""Ray's sockets lie deep in its folder, and a socket's path holds 107 bytes."""

_HASTY = {
    "RAY_NUM_REDIS_GET_RETRIES": "1",
    "RAY_py_gcs_connect_timeout_s": "3",
    "RAY_gcs_server_request_timeout_seconds": "5",
}
_LEAN = {"RAY_enable_worker_prestart": "0", "RAY_prestart_worker_first_driver": "0", "RAY_worker_niceness": "0"}
# Ray would kill a dying server's children, and among them is the one that removes its temporary folder.
_ON_NODES = {"RAY_kill_child_processes_on_worker_exit": "0"}


class Gateway:
    def __init__(self, address: str, stack: ExitStack) -> None:
        self._address, self._stack = address, stack
        self._servers: dict[int, Any] = {}
        self._on_nodes = dict(_ON_NODES)

    async def join(self) -> str | None:
        """Returns why Ray could not be started or joined, if it could not."""
        try:
            options = self._prepare()
            import ray

            self._stack.callback(ray.shutdown)
            ray.init(self._address, log_to_driver=False, **options)
        except Exception as error:  # Ray raises many kinds, and wraps the telling one.
            return _gist(error.__cause__ or error)
        return None

    async def machines(self) -> list[Machine]:
        import ray

        return [
            Machine(node["NodeID"], f"{node['NodeName']} ({node['NodeID'][:8]})", node["Resources"].get("CPU", 0))
            for node in await asyncio.to_thread(ray.nodes)
            if node["Alive"]
        ]

    async def launch(self, key: int, machine: Machine) -> None:
        import ray
        from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

        self._servers[key] = (
            ray.remote(Server)
            .options(
                num_cpus=0,
                max_concurrency=_CALLS_AT_ONCE,
                scheduling_strategy=NodeAffinitySchedulingStrategy(machine.id, soft=False),
                runtime_env={"env_vars": self._on_nodes},
                enable_task_events=False,
            )
            .remote()
        )

    async def ask(self, key: int, request: bytes) -> bytes | ServerLost:
        from ray.exceptions import RayActorError, RayError

        if key not in self._servers:
            return ServerLost("its server was ended")
        try:
            return bytes(await self._servers[key].answer.remote(request))
        except RayError as error:
            died = isinstance(error, RayActorError) and not error.actor_init_failed
            return ServerLost("the node or its server died" if died else _gist(error))

    async def kill(self, key: int) -> None:
        import ray

        if server := self._servers.pop(key, None):
            ray.kill(server)

    async def serve(self, channel: socket.socket) -> None:
        reader, writer = await asyncio.open_unix_connection(sock=channel)
        calls: set[asyncio.Task[None]] = set()

        async def answer(ticket: int, method: str, *arguments: object) -> None:
            try:
                result = await getattr(self, method)(*arguments)
            except Exception as error:  # The driver has no Ray to unpickle it with.
                result = Fatal(f"the Ray cluster ({self._address}) failed: {_gist(error)}")
            send(writer, ticket, result)

        async for message in receive(reader):
            calls.add(call := asyncio.create_task(answer(*message)))
            call.add_done_callback(calls.discard)
        stopping = (server.stop.remote() for server in self._servers.values())
        await asyncio.wait([asyncio.gather(*stopping, return_exceptions=True)], timeout=_STOP_SECONDS)

    def _prepare(self) -> dict[str, Any]:
        """Sets the environment, and returns the arguments of `ray.init`."""
        if self._address != LOCAL:
            os.environ.update(_HASTY | os.environ | EVERYWHERE)
            return {}
        if len(os.fsencode(Path(tempfile.gettempdir()).resolve())) > _LONGEST_TEMPORARY:
            tempfile.tempdir = "/tmp"
        folder = self._stack.enter_context(scratch_folder())
        self._on_nodes["HOME"] = str(Path.home())  # Only Ray is to have another home.
        for name in [name for name in os.environ if name.startswith("RAY_")]:
            del os.environ[name]  # They are meant for another cluster.
        os.environ.update(_LEAN | guard_own_cluster(folder))
        return {
            "include_dashboard": False,
            "num_gpus": 0,
            "object_store_memory": _STORE_BYTES,
            "_node_ip_address": "127.0.0.1",
            "_temp_dir": str(folder),
        }


def _gist(error: BaseException) -> str:
    """One line. Ray puts whole tracebacks into its messages."""
    lines = str(error).strip().splitlines() or [type(error).__name__]
    named = [line for line in lines if re.match(r"[\w.]+Error: ", line)]
    return (named[-1] if named else lines[0]).strip()


def main(address: str, descriptor: str) -> None:
    channel = socket.socket(fileno=int(descriptor))
    channel.set_inheritable(False)
    with ExitStack() as stack:
        asyncio.new_event_loop().run_until_complete(Gateway(address, stack).serve(channel))
    os._exit(0)  # A thread may still be waiting for a head that is gone.


if __name__ == "__main__":
    main(*sys.argv[1:])
