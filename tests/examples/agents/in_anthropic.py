import anthropic
from tickets import RULES, TOOLS, judge, task

runner = anthropic.Anthropic().beta.messages.tool_runner(
    model="small",
    max_tokens=2000,
    thinking={"type": "enabled", "budget_tokens": 1024},
    system=RULES,
    tools=[anthropic.beta_tool(tool) for tool in TOOLS],
    messages=[{"role": "user", "content": task["instruction"]}],
    stream=True,
)
judge(runner.until_done().content[-1].text)
