"""What happened in an agent's episodes, and its columns in the trajectories."""

import json
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

import pyarrow as pa

from ...data.conversations import Prompt
from ...data.messages import Message
from ...storage.trajectories import ENVIRONMENT_COPY, ENVIRONMENT_REWARD, UNSTORED
from ..episodes import Episode
from .running import Environment
from .spec import AgentSpec


@dataclass(eq=False)
class Record:
    episode: Episode
    environment: Environment | None
    prompt: Prompt = ""  # as the policy reads it
    opening: str = ""
    messages: list[Message] = field(default_factory=list)  # all that follows the prompt
    texts: list[str] = field(default_factory=list)  # each message as it was written
    reply: str = ""
    counts: Counter[str] = field(default_factory=Counter)
    reward: float | None = None
    copy: bytes | None = None

    def add(self, message: Message, text: str) -> None:
        self.messages.append(message)
        self.texts.append(text)

    @property
    def transcript(self) -> str:
        if isinstance(self.prompt, str):
            return "".join(self.texts)
        speakers = (" ".join(filter(None, [own["role"], own.get("name")])) for own in self.messages)
        return "\n".join(f"{speaker}: {text}" for speaker, text in zip(speakers, self.texts, strict=True))


def columns_of(records: Sequence[Record], spec: AgentSpec, seconds: float) -> dict[str, pa.Array]:
    """`seconds` is how long the shard waited for the user's code."""
    episodes = [record.episode for record in records]
    counted = [f"{kind}/{name}" for name in spec.tool_names for kind in ("calls", "failures")]
    counted += ["malformed_calls"] * bool(counted) + ["observations_cut"]
    columns = {
        "completion": pa.array([record.transcript for record in records], pa.string()),
        "action_mask": pa.array([own.per_token["action_mask"] for own in episodes], pa.list_(pa.int8())),
        "turns": pa.array([len(own.turns) for own in episodes], pa.int32()),
        "longest_turn": pa.array([max(len(turn.ids) for turn in own.turns) for own in episodes], pa.int32()),
        "ending": pa.array([str(own.ending) for own in episodes], pa.string()),
        "opening": pa.array([record.opening for record in records], pa.string()),
        "messages": pa.array([json.dumps(own.messages, ensure_ascii=False) for own in records], pa.string()),
        "reply": pa.array([record.reply for record in records], pa.string()),
        **{name: pa.array([record.counts[name] for record in records], pa.int32()) for name in counted},
        f"{UNSTORED}tool_seconds": pa.array([seconds] * len(records), pa.float64()),
    }
    if spec.description.has_reward:
        columns[ENVIRONMENT_REWARD] = pa.array([record.reward for record in records], pa.float64())
    if restarts := [record.environment.restarts for record in records if record.environment]:
        columns[f"{UNSTORED}restarts"] = pa.array(restarts, pa.int32())
    if spec.copies_environments:
        columns[ENVIRONMENT_COPY] = pa.array([record.copy for record in records], pa.large_binary())
    return columns
