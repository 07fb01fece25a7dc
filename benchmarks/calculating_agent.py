"""A calculator as a built-in tool, and an agent on the `openai` package that runs the same tool by itself."""

import json

from openai import OpenAI

SCHEMA = {
    "name": "multiply",
    "description": "Multiply two numbers.",
    "parameters": {
        "type": "object",
        "properties": {
            "a": {"type": "integer", "description": "The first."},
            "b": {"type": "integer", "description": "The second."},
        },
        "required": ["a", "b"],
    },
    "return": {"type": "integer"},
}


def multiply(a: int, b: int) -> int:
    """Multiply two numbers.

    Args:
        a: The first.
        b: The second.
    """
    return a * b


def solve(prompt: str, model: str) -> str:
    client, messages = OpenAI(), [{"role": "user", "content": prompt}]
    for _ in range(3):
        tools = [{"type": "function", "function": SCHEMA}]
        reply = client.chat.completions.create(model=model, messages=messages, tools=tools).choices[0].message
        messages.append(reply)
        for call in reply.tool_calls or ():
            result = multiply(**json.loads(call.function.arguments))
            messages.append({"role": "tool", "tool_call_id": call.id, "content": str(result)})
        if not reply.tool_calls:
            break
    return reply.content
