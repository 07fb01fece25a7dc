"""An ordinary agent on the `openai` package, with a Python interpreter as its one tool."""

import json

from openai import OpenAI

from kleash.api import run_code

CODE = {"type": "object", "properties": {"code": {"type": "string"}}, "required": ["code"]}
TOOLS = [{"type": "function", "function": {"name": "python", "description": "Run Python code.", "parameters": CODE}}]


def solve(prompt: str) -> str | None:
    client, messages = OpenAI(), [{"role": "user", "content": prompt}]
    while True:
        reply = client.chat.completions.create(model="policy", messages=messages, tools=TOOLS).choices[0].message
        if not reply.tool_calls:
            return reply.content
        messages.append(reply)
        for call in reply.tool_calls:
            ran = run_code(json.loads(call.function.arguments).get("code", ""), timeout=2)
            output = ran.stdout + ran.stderr.strip().rpartition("\n")[2]
            messages.append({"role": "tool", "tool_call_id": call.id, "content": output[:200]})
