from pydantic_ai import Agent
from tickets import RULES, TOOLS, judge, task

agent = Agent("openai:small", instructions=RULES, tools=TOOLS)
judge(agent.run_stream_sync(task["instruction"]).get_output())
