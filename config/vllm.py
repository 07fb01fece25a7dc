"""The settings of `rollout.engine=vllm`."""

import os
import re
import shutil
import sys
from pathlib import Path
from typing import Annotated

from pydantic import field_validator

from .errors import InputError
from .sections import Section, Text, Texts
from .traits import Anchored

# Each name also stands for the options that begin with it, unless it ends with `=`.
_REFUSED = {
    "the server listens only on a private socket": (
        "--host --port --uds --grpc --headless --api- --ssl- --root-path --tool-server --otlp- --kv-events- "
        "--kv-transfer- --ec-transfer- --weight-transfer-"
    ),
    "each worker has one server, so set rollout.workers": (
        "--data-parallel- -dp --nnodes -n --node-rank -r --master- --distributed-executor- --device-ids"
    ),
    "kleash gives it the model": (
        "--model= --tokenizer --skip-tokenizer- --tokens-only --load-format --hf- --trust-remote-code"
    ),
    "it would change the distribution, or its log-probs": (
        "--logprobs-mode --generation-config --override-generation- --logits-processors --watermark"
    ),
    "set precision": "--dtype",
    "set rollout.kv_cache_tokens": "--gpu-memory- --device-memory- --kv-cache-memory- --num-gpu-blocks-",
    "give its options in rollout.vllm.args": "--config",
}


class VllmSettings(Section):
    command: Annotated[Text, Anchored(lambda value, path: "/" in os.fspath(value))] = "vllm"
    """The program that each worker starts, which may lie in another environment; see vllm.md."""
    args: Texts = ()  # further options for `vllm serve`, such as `[--max-num-seqs=512]`

    @field_validator("args")
    @classmethod
    def _leave_the_rest_to_kleash(cls, args: tuple[str, ...]) -> tuple[str, ...]:
        """vLLM also reads an option that is cut short, or has underscores."""
        for option in (found[0].replace("_", "-") for arg in args if (found := re.match(r"--?[a-z][\w-]*", arg))):
            for reason, names in _REFUSED.items():
                if any(option.startswith(name) or name.startswith(option) for name in names.split()):
                    raise ValueError(f"{option} can't be given: {reason}")
        return args

    def find(self) -> str | None:
        """Also beside this Python, whose environment may not have been activated."""
        return shutil.which(self.command) or shutil.which(self.command, path=Path(sys.executable).parent)

    def program(self) -> str:
        if not (found := self.find()):
            raise InputError(
                f"rollout.engine=vllm needs the program {self.command} on each worker's machine, and it is not there. "
                "Install it with `python -m venv ~/vllm && ~/vllm/bin/pip install vllm`, and set "
                "rollout.vllm.command=~/vllm/bin/vllm."
            )
        return found
