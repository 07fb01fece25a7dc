"""Agents that know nothing of kleash. They use only the standard library, which starts quickly."""

import fcntl
import json
import os
import random
import signal
import subprocess
import sys
import time
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

URL, KEY = os.environ.get("OPENAI_BASE_URL"), os.environ.get("OPENAI_API_KEY")


def tools(*names):
    return [{"type": "function", "function": {"name": name}} for name in names]


def request_for(body=None, path="chat/completions", key=KEY, retry=0):
    headers = {"Authorization": f"Bearer {key}", "x-stainless-retry-count": str(retry)}
    return urllib.request.Request(f"{URL}/{path}", body and json.dumps(body).encode(), headers)


def send(*arguments, **options):
    try:
        with urllib.request.urlopen(request_for(*arguments, **options)) as response:
            return json.load(response)
    except urllib.error.HTTPError as error:
        return json.load(error)["error"] | {"status": error.code}


def ask(messages, **options):
    return send({"messages": messages, **options})["choices"][0]["message"]


def user(text):
    return {"role": "user", "content": text}


def dawdle():
    time.sleep(random.SystemRandom().random() * float(os.environ.get("DELAY", 0)))


def note(text):
    with (file := Path(os.environ["NOTES"], "notes")).open("a") as notes:
        notes.write(f"{text}\n")
    return file.read_text().count(text)


def count(prompt, turns=3):
    """It pays for each call of `bump`."""
    messages, bumps = [user(prompt)], 0
    for _ in range(turns):
        dawdle()
        messages.append(reply := ask(messages, tools=tools("roll", "bump")))
        for call in reply.get("tool_calls", ()):
            bumps += call["function"]["name"] == "bump"
            messages.append({"role": "tool", "tool_call_id": call["id"], "content": "c" * bumps})
        if "tool_calls" not in reply:
            break
    return bumps / 4


def delegate(prompt):
    """A sub-agent comes between two turns, and pays for each a."""
    first = ask([user(prompt)])
    helper = ask([user("cc")])
    last = ask([user(prompt), first, user(helper["content"][:2])])
    return (helper["content"] + last["content"]).count("a") / 4


def fan_out(prompt):
    """Two branches of one conversation, side by side."""
    first = ask([user(prompt)])

    def branch(text):
        dawdle()
        return ask([user(prompt), first, user(text)])["content"]

    with ThreadPoolExecutor() as threads:
        return "".join(threads.map(branch, "bc")).count("a") / 4


def queue_up(prompt):
    with Path(os.environ["NOTES"], "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        return ask([user(prompt)])["content"]


def misbehave(prompt, how):
    if how == "absent":
        return 1.0
    reply = ask([user(prompt)])["content"]
    if how == "raises" or (how == "picky" and "a" in reply):
        raise KeyError("no such thing")
    if how == "hangs":
        note(str(subprocess.Popen(["sleep", "600"]).pid))
        time.sleep(600)
    while how == "greedy":
        urllib.request.urlopen(request_for({"messages": [user(prompt)]}))
    while how == "endless":
        send({"messages": [user(prompt)]})
    if how == "dies" or (how in ("killed", "fickle") and note("killed") == 1):
        ask([user("b" if how == "killed" else str(os.getpid()))])
        os.kill(os.getpid(), signal.SIGKILL)
    if how == "killed":
        ask([user("b")])
    return {"a": 1} if how == "muddled" else -1.0


def requests(sent):
    """Sends what its row says, and answers with what came back."""
    return json.dumps([send(**request) for request in sent])


def arguments(prompt, base_url, api_key, model, seed, colour):
    assert (base_url, api_key) == (URL, KEY)
    return json.dumps([prompt, model, seed, colour, api_key])


if __name__ == "__main__":
    row = json.load(sys.stdin)
    print("Thinking...")
    subprocess.Popen(["sleep", "600"])
    print(ask([user(row["prompt"])])["content"].replace("@", row["api_key"]))
    sys.exit(row.get("status"))
