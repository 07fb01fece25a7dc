"""An agent on LangGraph."""

import os
from contextlib import suppress

from langchain_openai import ChatOpenAI
from langgraph.errors import GraphRecursionError
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode, tools_condition

os.environ["LANGSMITH_TRACING"] = "false"
calls = []


def bump() -> str:
    """Count."""
    calls.append("c")
    return "c"


def solve(prompt, model):
    chat = ChatOpenAI(model=model, temperature=0).bind_tools([bump])
    graph = StateGraph(MessagesState).add_node("tools", ToolNode([bump]))
    graph.add_node("policy", lambda state: {"messages": [chat.invoke(state["messages"])]})
    graph.add_edge(START, "policy").add_conditional_edges("policy", tools_condition).add_edge("tools", "policy")
    with suppress(GraphRecursionError):
        graph.compile().invoke({"messages": [("user", prompt)]}, {"recursion_limit": 6})
    return len(calls) / 4
