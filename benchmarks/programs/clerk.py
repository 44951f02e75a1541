"""An agent program that starts in a moment. It reads pages until the model names one, and times each call."""

import json
import os
import socket
import sys
import time

PAGE = "Some words of a page. " * 25
TOOL = {"type": "function", "function": {"name": "read", "parameters": {"type": "object", "properties": {}}}}
host, _, path = os.environ["OPENAI_BASE_URL"].removeprefix("http://").partition("/")
task, waits = json.load(sys.stdin), []


def ask(messages: list) -> dict:
    """By hand, since importing an HTTP client would take longer than all the rest."""
    data = json.dumps({"model": "clerk", "messages": messages, "tools": [TOOL]}).encode()
    head = f"POST /{path}/chat/completions HTTP/1.0\r\nAuthorization: Bearer {os.environ['OPENAI_API_KEY']}\r\n"
    began = time.perf_counter()
    with socket.socket() as link:
        link.connect((host.partition(":")[0].encode(), int(host.partition(":")[2])))
        link.sendall(f"{head}Content-Length: {len(data)}\r\n\r\n".encode() + data)
        answer = link.makefile("rb").read().partition(b"\r\n\r\n")[2]
    waits.append(time.perf_counter() - began)
    return json.loads(answer)["choices"][0]["message"]


history = [{"role": "user", "content": task["instruction"]}]
while (reply := ask(history)).get("tool_calls"):
    history += [reply, {"role": "tool", "tool_call_id": reply["tool_calls"][0]["id"], "content": PAGE}]
timed = {"reason": json.dumps(sorted(waits)[len(waits) // 2])} if task.get("timed") else {}
print(json.dumps({"passed": reply["content"] == "Found."} | timed))
