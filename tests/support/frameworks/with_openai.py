"""An agent on the `openai` package. Its client is made on import, from the environment's variables."""

from openai import OpenAI

client = OpenAI()
TOOLS = [{"type": "function", "function": {"name": "bump", "description": "Count.", "parameters": {"type": "object"}}}]


def solve(prompt):
    messages, count = [{"role": "user", "content": prompt}], 0
    for _ in range(3):
        with client.chat.completions.stream(model="gpt-5", messages=messages, tools=TOOLS) as stream:
            messages.append(reply := stream.until_done().current_completion_snapshot.choices[0].message)
        if not reply.tool_calls:
            break
        for call in reply.tool_calls:
            count += call.function.name == "bump"
            messages.append({"role": "tool", "tool_call_id": call.id, "content": "c" * count})
    return count / 4
