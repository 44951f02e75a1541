"""The three APIs that an actor can be called by."""

from replay.programs.routes.anthropic import Messages
from replay.programs.routes.chat import Chat
from replay.programs.routes.responses import Responses
from replay.programs.routes.route import Route

ROUTES: dict[str, Route] = {"chat/completions": Chat(), "responses": Responses(), "messages": Messages()}
"""By their path after /v1/."""
