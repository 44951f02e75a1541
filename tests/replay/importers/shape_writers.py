"""Writes one made-up episode in the shapes of other APIs and frameworks, and as traces."""

import json

from tests.replay.importers.writers import SCHEMA, TOOL, lines, openai_messages, openai_reply, said


def _turns(talk, user, reply, results):
    """`reply` and `results` give the messages of one turn."""
    found = [user(talk.task)]
    for own, calls in talk:
        found += [*reply(own, calls), *(results(calls) if calls else ()), *([user(own.user)] if own.user else ())]
    return found


def _arguments(call):
    return {"command": call[1]}


def gemini(talk):
    def reply(own, calls):
        parts = [{"text": own.thought, "thought": True}, {"text": own.text}]
        return [
            {
                "role": "model",
                "parts": parts + [{"functionCall": {"name": "bash", "args": _arguments(c)}} for c in calls],
            }
        ]

    def results(calls):
        parts = [{"functionResponse": {"name": "bash", "response": {"output": c[2]}}} for c in calls]
        return [{"role": "user", "parts": parts}]

    contents = _turns(talk, lambda text: {"parts": [{"text": text}]}, reply, results)
    system = {"parts": [{"text": talk.system}]}
    return {"systemInstruction": system, "tools": [{"functionDeclarations": [TOOL]}], "contents": contents}


def adk(talk):
    """The Python SDK writes every field of a part, in snake case."""
    log = json.loads(json.dumps(gemini(talk)).replace("functionCall", "function_call").replace("onResp", "on_resp"))
    blank = dict.fromkeys(("inline_data", "text", "function_call", "function_response"))
    events = [{"author": "clerk", "id": "e", "actions": {"state_delta": {"k": "unsaid"}}}]
    for content in log.pop("contents"):
        events.append({"author": "clerk", "content": content | {"parts": [blank | part for part in content["parts"]]}})
    return log | {"events": events}


def bedrock(talk):
    def reply(own, calls):
        parts = [{"reasoningContent": {"reasoningText": {"text": own.thought, "signature": "x"}}}, {"text": own.text}]
        parts += [{"toolUse": {"toolUseId": c[0], "name": "bash", "input": _arguments(c)}} for c in calls]
        return [said("assistant", parts)]

    def results(calls):
        parts = [{"toolResult": {"toolUseId": c[0], "content": [{"text": c[2]}]}} for c in reversed(calls)]
        return [said("user", [*parts, {"cachePoint": {"type": "default"}}])]

    tool = {"toolSpec": {"name": "bash", "description": TOOL["description"], "inputSchema": {"json": SCHEMA}}}
    messages = _turns(talk, lambda text: said("user", [{"text": text}]), reply, results)
    return {"system": [{"text": talk.system}], "toolConfig": {"tools": [tool]}, "messages": messages}


def genai_messages(talk):
    def text(role, content):
        return {"role": role, "parts": [{"type": "text", "content": content}]}

    def reply(own, calls):
        parts = [{"type": "reasoning", "content": own.thought}, {"type": "text", "content": own.text}]
        parts += [{"type": "tool_call", "id": c[0], "name": "bash", "arguments": _arguments(c)} for c in calls]
        return [{"role": "assistant", "parts": parts}]

    def results(calls):
        return [
            {"role": "tool", "parts": [{"type": "tool_call_response", "id": c[0], "response": c[2]}]} for c in calls
        ]

    return [text("system", talk.system), *_turns(talk, lambda content: text("user", content), reply, results)]


def value_parts(talk):
    def text(role, value):
        return said(role, [{"type": "text", "value": value}])

    def reply(own, calls):
        parts = [{"type": "reasoning", "value": own.thought}, {"type": "text", "value": own.text}]
        made = [json.dumps({"name": "bash", "arguments": _arguments(c)}) for c in calls]
        return [said("assistant", parts + [{"type": "tool_call", "value": call} for call in made])]

    turns = _turns(talk, lambda value: text("user", value), reply, lambda calls: [said("tool", c[2]) for c in calls])
    return {"tools": json.dumps([TOOL]), "messages": [text("system", talk.system), *turns]}


def _thinking(own):
    return f"<think>{own.thought}</think>\n\n" * bool(own.thought) + own.text


def sharegpt(talk):
    def reply(own, calls):
        made = json.dumps([{"name": "bash", "arguments": _arguments(c)} for c in calls])
        return [{"from": "gpt", "value": _thinking(own)}] + [{"from": "function_call", "value": made}] * bool(calls)

    def results(calls):
        return [{"from": "observation", "value": c[2]} for c in calls]

    turns = _turns(talk, lambda text: {"from": "human", "value": text}, reply, results)
    return {"system": talk.system, "tools": json.dumps([TOOL]), "conversations": turns}


def tagged(talk):
    def reply(own, calls):
        tags = (
            f"\n<tool_call>\n{json.dumps({'name': 'bash', 'arguments': _arguments(c)})}\n</tool_call>" for c in calls
        )
        return [said("assistant", _thinking(own) + "".join(tags))]

    def results(calls):
        named = (json.dumps({"name": "bash", "content": c[2]}) for c in calls)
        return [said("user", "\n".join(f"<tool_response>\n{result}\n</tool_response>" for result in named))]

    return [said("system", talk.system), *_turns(talk, lambda text: said("user", text), reply, results)]


def langchain(talk):
    def dumped(kind, **fields):
        return {"lc": 1, "type": "constructor", "id": ["langchain_core", "messages", kind], "kwargs": fields}

    def reply(own, calls):
        made = [{"type": "tool_call", "id": c[0], "name": "bash", "args": _arguments(c)} for c in calls]
        sent = {"reasoning_content": own.thought, "tool_calls": openai_reply(own, calls)["tool_calls"]}
        return [dumped("AIMessageChunk", content=own.text, tool_calls=made, additional_kwargs=sent)]

    def results(calls):
        return [dumped("ToolMessage", content=c[2], tool_call_id=c[0], artifact="unsaid") for c in calls]

    turns = _turns(talk, lambda text: dumped("HumanMessage", content=text), reply, results)
    return {"messages": [dumped("SystemMessage", content=talk.system), *turns]}


def pydantic_ai(talk):
    def request(*parts):
        return {"kind": "request", "instructions": talk.system, "parts": list(parts)}

    def reply(own, calls):
        parts = [{"part_kind": "thinking", "content": own.thought}, {"part_kind": "text", "content": own.text}]
        parts += [
            {"part_kind": "tool-call", "tool_name": "bash", "tool_call_id": c[0], "args": _arguments(c)} for c in calls
        ]
        return [{"kind": "response", "parts": parts}]

    def results(calls):
        kinds = ("tool-return", "retry-prompt")
        parts = (
            {"part_kind": kinds[n % 2], "tool_name": "bash", "tool_call_id": c[0], "content": c[2]}
            for n, c in enumerate(calls)
        )
        return [request(*parts)]

    return _turns(talk, lambda text: request({"part_kind": "user-prompt", "content": text}), reply, results)


def gemini_cli(talk):
    """A reply is written again once its calls have run."""

    def reply(own, calls):
        message = {"id": own.text, "type": "gemini", "content": own.text, "thoughts": [{"description": own.thought}]}
        made = [{"id": c[0], "name": "bash", "args": _arguments(c), "resultDisplay": "unsaid"} for c in calls]
        for call, (_, _, output) in zip(made, calls, strict=True):
            call["result"] = [{"functionResponse": {"id": call["id"], "name": "bash", "response": {"output": output}}}]
        return [
            message,
            {"$set": {"lastUpdated": "now"}},
            message | {"toolCalls": made},
            {"type": "info", "content": "unsaid"},
        ]

    turns = _turns(talk, lambda text: {"type": "user", "content": [{"text": text}]}, reply, lambda calls: [])
    return lines([{"sessionId": "s", "projectHash": "p"}, *turns])


def exchanges(messages):
    """Each request, with the reply to it."""
    return [(messages[:at], message) for at, message in enumerate(messages) if message["role"] == "assistant"]


def span(number, attributes, parent="", trace="t", **more):
    ids = {"trace_id": trace, "span_id": f"s{number}", "parent_span_id": parent and f"s{parent}"}
    return ids | {"name": "span", "start_time": number, "attributes": attributes} | more


def genai_call(request, reply):
    sent = {"gen_ai.input.messages": json.dumps(request), "gen_ai.output.messages": json.dumps([reply])}
    about = {"gen_ai.request.model": "m", "gen_ai.request.temperature": 0.5, "gen_ai.usage.output_tokens": 7}
    return {"gen_ai.operation.name": "chat", "gen_ai.tool.definitions": json.dumps([TOOL]), **sent, **about}


def genai_spans(talk, trace="t"):
    calls = enumerate(exchanges(genai_messages(talk)), 1)
    return [span(10 * number, genai_call(*call), trace=trace) for number, call in calls]


def _flat(prefix, value):
    if not isinstance(value, dict | list):
        return {} if value in (None, "") else {prefix: value}
    pairs = value.items() if isinstance(value, dict) else enumerate(value)
    return {name: leaf for key, inner in pairs for name, leaf in _flat(f"{prefix}.{key}", inner).items()}


def openinference_call(request, reply):
    def wrapped(message):
        return {"message": message | {"tool_calls": [{"tool_call": call} for call in message.get("tool_calls", ())]}}

    llm = {"input_messages": [*map(wrapped, request)], "output_messages": [wrapped(reply)], "model_name": "m"}
    llm["tools"] = [{"tool": {"json_schema": json.dumps({"type": "function", "function": TOOL})}}]
    return {"openinference.span.kind": "LLM"} | _flat("llm", llm)


def openinference_otlp(talk):
    """A line for each batch, the last first."""
    batches = []
    for number, call in enumerate(exchanges(openai_messages(talk)), 9):
        attributes = [{"key": key, "value": {"stringValue": value}} for key, value in openinference_call(*call).items()]
        own = {"traceId": "t", "spanId": str(number), "startTimeUnixNano": str(number), "attributes": attributes}
        batches.insert(0, {"resourceSpans": [{"scopeSpans": [{"spans": [own]}]}]})
    return lines(batches)


def indexed_spans(talk):
    """As OpenLLMetry wrote them."""
    calls = enumerate(exchanges(openai_messages(talk)))
    return [span(n, _flat("gen_ai", {"prompt": request, "completion": [reply]})) for n, (request, reply) in calls]


def event_spans(talk):
    """As Strands writes them: an event for each message, with Bedrock's parts as JSON text."""
    log, spans = bedrock(talk), []
    for number, (request, reply) in enumerate(exchanges([said("system", log["system"]), *log["messages"]])):
        events = [
            {"name": f"gen_ai.{m['role']}.message", "attributes": {"content": json.dumps(m["content"])}}
            for m in request
        ]
        events.append({"name": "gen_ai.choice", "attributes": {"message": json.dumps(reply["content"])}})
        spans.append(span(number, {"gen_ai.operation.name": "chat"}, events=events))
    return spans


def adk_spans(talk):
    log = gemini(talk)
    config = {"system_instruction": talk.system, "tools": log["tools"]}
    spans = []
    for at, content in enumerate(log["contents"]):
        if content.get("role") == "model":
            request = {"model": "m", "config": config, "contents": log["contents"][:at]}
            own = {"llm_request": json.dumps(request), "llm_response": json.dumps({"content": content})}
            spans += [span(10 * at + 1, {"gen_ai.operation.name": "generate_content"}, 10 * at)]
            spans += [span(10 * at, _flat("gcp.vertex.agent", own))]
    return spans


def langfuse(talk):
    schema = said("tool", {"type": "function", "function": TOOL})
    observations = [
        {"id": str(n), "traceId": "t", "type": "GENERATION", "startTime": f"2026-01-01T00:00:{n:02}Z", "model": "m"}
        | {"input": [*request, schema], "output": json.dumps(reply)}
        for n, (request, reply) in enumerate(exchanges(openai_messages(talk)))
    ]
    return {"trace": {"id": "t", "observations": observations}, "observations": observations}


CHATS = {
    "Gemini": gemini,
    "ADK": adk,
    "Bedrock": bedrock,
    "GenAI messages": genai_messages,
    "value parts": value_parts,
    "ShareGPT": sharegpt,
    "tags": tagged,
    "LangChain": langchain,
    "pydantic-ai": pydantic_ai,
    "Gemini CLI": gemini_cli,
}
TRACES = {
    "GenAI": genai_spans,
    "OpenInference": openinference_otlp,
    "indexed": indexed_spans,
    "events": event_spans,
    "ADK spans": adk_spans,
    "Langfuse": langfuse,
}
