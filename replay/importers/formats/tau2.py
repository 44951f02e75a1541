"""The results of τ²-bench. The agent's model and policy stand once, above all the simulations."""

from typing import Any

from replay.importers.formats import chat
from replay.importers.metadata import describe
from replay.importers.transcript import Transcript, first

_FAULTS = ("infrastructure_error", "unexpected_error", "user_error")


def read(simulation: Any, info: Any) -> Transcript | None:
    if not first(simulation, str, "termination_reason") or not (messages := first(simulation, list, "messages")):
        return None
    policy = first(simulation, str, "policy") or first(info, str, "environment_info.policy")
    request = (first(info, dict, "agent_info.llm_args") or {}) | {"model": first(info, str, "agent_info.llm")}
    transcript = describe(chat.read_messages(messages, {"system": policy}, calls_tools=True), simulation, request)
    transcript.doubts.append("τ²-bench logs neither its tool schemas nor the instructions around its policy")
    if simulation["termination_reason"] in _FAULTS:
        transcript.interrupt(f"its harness stopped on an error ({simulation['termination_reason']})")
    return transcript
