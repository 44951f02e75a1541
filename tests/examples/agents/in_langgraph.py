from langchain_openai import ChatOpenAI
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode, tools_condition
from tickets import RULES, TOOLS, judge, task

model = ChatOpenAI(model="small", streaming=True, stream_usage=True).bind_tools(TOOLS)
graph = StateGraph(MessagesState)
graph.add_node("agent", lambda state: {"messages": [model.invoke([("system", RULES), *state["messages"]])]})
graph.add_node("tools", ToolNode(TOOLS))
graph.add_edge(START, "agent")
graph.add_conditional_edges("agent", tools_condition)
graph.add_edge("tools", "agent")
judge(graph.compile().invoke({"messages": [("user", task["instruction"])]})["messages"][-1].content)
