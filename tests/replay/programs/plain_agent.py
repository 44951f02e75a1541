"""An agent with no framework, on any of the three routes. A task's keys choose how it behaves."""

import json
import os
import socket
import sys
import time

task = json.load(sys.stdin)
route = task.get("route", "chat/completions")
SCHEMA = {"type": "object", "properties": {"ticket": {"type": "string"}}}
TOOLS = {
    "chat/completions": lambda name: {"type": "function", "function": {"name": name, "parameters": SCHEMA}},
    "responses": lambda name: {"type": "function", "name": name, "parameters": SCHEMA},
    "messages": lambda name: {"name": name, "input_schema": SCHEMA},
}


def post(route, body, base=None, key=None):
    """By hand, since importing an HTTP client would take longer than all the rest."""
    host, _, path = (base or os.environ["OPENAI_BASE_URL"]).removeprefix("http://").partition("/")
    data = json.dumps(body).encode()
    head = f"POST /{path}/{route} HTTP/1.0\r\nAuthorization: Bearer {key or os.environ['OPENAI_API_KEY']}\r\n"
    with socket.socket() as link:
        link.connect((host.partition(":")[0].encode(), int(host.partition(":")[2])))
        link.sendall(f"{head}X-Team: blue\r\nContent-Length: {len(data)}\r\n\r\n".encode() + data)
        head, _, answer = link.makefile("rb").read().partition(b"\r\n\r\n")
    if head.split()[1] != b"200":
        raise RuntimeError(f"{head.split()[1].decode()} {answer.decode()}")
    return json.loads(answer)


def ask(system, history, **more):
    """Adds the reply to `history`, and returns its calls."""
    body = {"model": "small", "tools": [TOOLS[route](name) for name in ("open", "note", "close")], "odd": [1]} | more
    if route == "responses":
        history += (output := post(route, body | {"instructions": system, "input": history})["output"])
        return [(c["call_id"], c["name"], json.loads(c["arguments"])) for c in output if c["type"] == "function_call"]
    if route == "messages":
        blocks = post(route, body | {"system": system, "messages": history})["content"]
        history.append({"role": "assistant", "content": blocks})
        return [(block["id"], block["name"], block["input"]) for block in blocks if block["type"] == "tool_use"]
    said = post(route, body | {"messages": [{"role": "system", "content": system}, *history]})["choices"][0]["message"]
    history.append(said)
    calls = said.get("tool_calls") or []
    return [(call["id"], call["function"]["name"], json.loads(call["function"]["arguments"])) for call in calls]


def result(call_id, text):
    if route == "responses":
        return {"type": "function_call_output", "call_id": call_id, "output": text}
    if route == "messages":
        return {"role": "user", "content": [{"type": "tool_result", "tool_use_id": call_id, "content": text}]}
    return {"role": "tool", "tool_call_id": call_id, "content": text}


def main():
    ticket = os.urandom(16).hex() if task.get("fresh") else "T7"
    opening = task["instruction"]
    if user := task.get("user"):
        body = {"model": user, "messages": [{"role": "user", "content": "Play a customer."}]}
        base = os.environ["CURATOR_SIDE_URL"] if user == "small" else None
        opening += " " + post("chat/completions", body, base)["choices"][0]["message"]["content"]
    system, history, done = "You are the front desk.", [{"role": "user", "content": opening}], []
    while calls := ask(system + (f" It is {time.time()}." if task.get("fresh") else ""), history):
        for call_id, name, arguments in calls:
            known = name == "open" or arguments.get("ticket") == ticket
            done += [name] if known else []
            text = f"ticket {ticket}" if name == "open" else "done" if known else "no such ticket"
            history.append(result(call_id, text + (os.environ[task["shows"]] if "shows" in task else "")))
        if "note" in done:
            system = "You are the back office."
            if task.get("compacts"):
                history[:] = [{"role": "user", "content": f"So far: {done}, ticket {ticket}."}]
    print("Some other output.")
    print(json.dumps({"passed": done == ["open", "note", "close"], "reason": f"it did {done}"}))


if __name__ == "__main__":
    main()
