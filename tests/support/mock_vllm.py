"""A stand-in for `vllm serve`, for GPT-2 models in fp32. It computes in numpy, so that it starts at once.

`--events=FILE` gets a line for its start and for each request. `--fault=NAME` makes it misbehave.
"""

import argparse
import json
import os
import signal
import socketserver
import subprocess
import sys
import time
from http.server import BaseHTTPRequestHandler
from multiprocessing.shared_memory import SharedMemory
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file
from tokenizers import Tokenizer


def softmax(scores):
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


class Model:
    def __init__(self, folder):
        self._weights = {
            name.removeprefix("transformer."): w for name, w in load_file(folder / "model.safetensors").items()
        }
        self.config = json.loads((folder / "config.json").read_text())

    def logits(self, ids):
        weights, heads = self._weights, self.config["n_head"]

        def norm(x, name):
            normed = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5)
            return normed * weights[f"{name}.weight"] + weights[f"{name}.bias"]

        def linear(x, name):
            return x @ weights[f"{name}.weight"] + weights[f"{name}.bias"]

        x = weights["wte.weight"][ids] + weights["wpe.weight"][: len(ids)]
        for layer in (f"h.{number}" for number in range(self.config["n_layer"])):
            mixed = linear(norm(x, f"{layer}.ln_1"), f"{layer}.attn.c_attn")
            query, key, value = mixed.reshape(len(ids), 3, heads, -1).transpose(1, 2, 0, 3)
            scores = np.where(np.tri(len(ids)), query @ key.transpose(0, 2, 1) / key.shape[-1] ** 0.5, -np.inf)
            x = x + linear((softmax(scores) @ value).transpose(1, 0, 2).reshape(x.shape), f"{layer}.attn.c_proj")
            wide = linear(norm(x, f"{layer}.ln_2"), f"{layer}.mlp.c_fc")
            gelu = wide * (1 + np.tanh((2 / np.pi) ** 0.5 * (wide + 0.044715 * wide**3))) / 2
            x = x + linear(gelu, f"{layer}.mlp.c_proj")
        head = weights["wte.weight" if self.config["tie_word_embeddings"] else "lm_head.weight"]
        return head @ norm(x[-1], "ln_f")


class Engine:
    def __init__(self, options):
        self._options, self._model = options, Model(options.folder)
        self._tokenizer = Tokenizer.from_file(str(options.folder / "tokenizer.json"))
        self._is_asleep = self._has_a_stale_cache = False

    def answer(self, path, body):
        if path == "/v1/completions":
            assert not self._is_asleep and not self._has_a_stale_cache
            return {"choices": [self._complete(body)]}
        if path == "/collective_rpc" and self._options.fault != "ignores reloads":
            assert body["method"] == "reload_weights" and not self._is_asleep
            self._model, self._has_a_stale_cache = Model(Path(body["kwargs"]["weights_path"])), True
        self._has_a_stale_cache &= path != "/reset_prefix_cache"
        self._is_asleep = {"/sleep?level=1": True, "/wake_up": False}.get(path, self._is_asleep)
        return {"success": True}

    def _complete(self, body):
        fault, random, ids, logprobs = self._options.fault, np.random.default_rng(body["seed"]), [], []
        if fault == "dies at requests":
            print("RuntimeError: the engine broke", flush=True)
            os.kill(os.getpid(), signal.SIGKILL)
        if len(body["prompt"]) + body["max_tokens"] > self._model.config["n_positions"]:
            raise ValueError("This model's maximum context length is less")
        stop_ids = body["stop_token_ids"] + [self._model.config["eos_token_id"]] * (not body["ignore_eos"])
        stops = {"misses stop strings": [], "sees false stop strings": ["c", "1"]}.get(fault, body["stop"])
        while len(ids) < body["max_tokens"]:
            chances = softmax(self._model.logits(body["prompt"] + ids).astype(float) / (body["temperature"] or 1))
            ids.append(int(random.choice(len(chances), p=chances) if body["temperature"] else chances.argmax()))
            logprobs.append(float(np.log(chances[ids[-1]])))
            if ids[-1] in stop_ids or any(stop in self._tokenizer.decode(ids, False) for stop in stops):
                break
        return {"token_ids": ids, "logprobs": {"token_logprobs": logprobs}}


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("command", choices=["serve"])
    parser.add_argument("folder", type=Path)
    for name in ("--uds", "--events", "--fault"):
        parser.add_argument(name)
    options, _ = parser.parse_known_args()
    if options.fault == "can't start":
        sys.exit("ValueError: the cause\n" + "a line of a traceback\n" * 50)

    def note(**event):
        with Path(options.events).open("a") as file:
            file.write(json.dumps(event) + "\n")

    child = subprocess.Popen(["sleep", "600"])  # as vLLM's engine, which doesn't end with its parent
    switches = {name: value for name, value in os.environ.items() if name.startswith(("VLLM_", "DO_NOT", "PYTHONPATH"))}
    memory = SharedMemory(create=True, size=1)
    note(path="start", pids=[os.getpid(), child.pid], socket=options.uds, memory=memory.name, environment=switches)
    engine = Engine(options)

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers.get("content-length", 0))) or "null")
            note(path=self.path, body=body)
            try:
                status, reply = 200, engine.answer(self.path, body)
            except ValueError as error:
                status, reply = 400, {"error": {"message": str(error)}}
            self.send_response(status)
            self.end_headers()
            self.wfile.write(json.dumps(reply).encode())

        def do_GET(self):
            self.send_response(200)
            self.end_headers()

        def log_message(self, *_):
            pass

    socketserver.UnixStreamServer.request_queue_size = 1024
    if options.fault == "ignores SIGTERM":
        signal.signal(signal.SIGTERM, lambda *_: time.sleep(600))
    socketserver.UnixStreamServer(options.uds, Handler).serve_forever()


if __name__ == "__main__":
    main()
