"""A model's server on loopback, with OpenAI's two routes and Anthropic's. It shares no code with the gateway."""

import json
import threading
from contextlib import contextmanager
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


@dataclass
class Heard:
    route: str
    body: dict
    headers: dict

    @property
    def history(self):
        history = self.body.get("messages") or self.body.get("input") or []
        return [{"role": "user", "content": history}] if isinstance(history, str) else history

    @property
    def text(self):
        return json.dumps([self.body.get("system"), self.body.get("instructions"), self.history])

    @property
    def called(self):
        """The names of the tools that the history has called."""
        parts = [part for item in self.history for part in [item, *_listed(item, "content", "tool_calls")]]
        calls = (part for part in parts if part.get("type") in ("function", "function_call", "tool_use"))
        return [call.get("function", call)["name"] for call in calls]


def _listed(item, *keys):
    return [part for key in keys if isinstance(item.get(key), list) for part in item[key]]


def answer(heard, said):
    """`said` is text, or a tool's name and its arguments."""
    is_call, number = not isinstance(said, str), len(heard.history)
    name, arguments = said if is_call else (None, None)
    common = {"id": f"reply_{number}", "model": heard.body["model"]}
    if heard.route == "messages":
        call = {"type": "tool_use", "id": f"toolu_{number}", "name": name, "input": arguments}
        blocks = [{"type": "thinking", "thinking": "Hm.", "signature": "c2ln"}] if "thinking" in heard.body else []
        return common | {
            "type": "message",
            "role": "assistant",
            "content": [*blocks, call if is_call else {"type": "text", "text": said}],
            "stop_reason": "tool_use" if is_call else "end_turn",
            "usage": {"input_tokens": 50, "output_tokens": 5},
        }
    if heard.route == "responses":
        call = {"type": "function_call", "call_id": f"call_{number}", "name": name, "arguments": json.dumps(arguments)}
        parts = [{"type": "output_text", "text": said, "annotations": []}]
        item = call if is_call else {"type": "message", "role": "assistant", "content": parts}
        usage = {"input_tokens": 50, "output_tokens": 5, "total_tokens": 55}
        usage |= {"input_tokens_details": {"cached_tokens": 0}, "output_tokens_details": {"reasoning_tokens": 0}}
        output = [item | {"id": f"item_{number}", "status": "completed"}]
        return common | {"object": "response", "created_at": 1, "status": "completed", "output": output, "usage": usage}
    call = {"id": f"call_{number}", "type": "function", "function": {"name": name, "arguments": json.dumps(arguments)}}
    message = {"role": "assistant"} | ({"content": None, "tool_calls": [call]} if is_call else {"content": said})
    return common | {
        "object": "chat.completion",
        "created": 1,
        "choices": [{"index": 0, "message": message, "finish_reason": "tool_calls" if is_call else "stop"}],
        "usage": {"prompt_tokens": 50, "completion_tokens": 5, "total_tokens": 55},
    }


@contextmanager
def model_server(model):
    """`model(heard)` gives what `answer` takes, or a status and a body. The server has a `url`, and all it `heard`."""

    class Handler(BaseHTTPRequestHandler):
        protocol_version, wbufsize = "HTTP/1.1", -1

        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["content-length"])))
            headers = {name.lower(): value for name, value in self.headers.items()}
            server.heard.append(heard := Heard(self.path.removeprefix("/v1/").partition("?")[0], body, headers))
            said = server.model(heard)
            status, reply = said if isinstance(said[0], int) else (200, answer(heard, said))
            data = json.dumps(reply).encode()
            self.send_response(status)
            self.send_header("content-type", "application/json")
            self.send_header("content-length", str(len(data)))
            self.end_headers()
            self.wfile.write(data)

        def log_message(self, *_):
            pass

    class Server(ThreadingHTTPServer):
        request_queue_size = 256

    with Server(("127.0.0.1", 0), Handler) as server:
        server.model, server.heard, server.url = model, [], f"http://127.0.0.1:{server.server_port}/v1"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
