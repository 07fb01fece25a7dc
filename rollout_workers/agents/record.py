"""What has happened in an episode of the tool loop so far."""

from collections import Counter
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

from ...data.conversations import Prompt
from ...data.messages import Message
from ...storage.trajectory import EpisodeDetails, Trajectory
from ..episodes import Episode
from .openenv import OpenEnvEpisode
from .running import Environment
from .sessions import Session

if TYPE_CHECKING:
    from .spec import ToolLoopSpec


@dataclass(eq=False)
class EpisodeRecord:
    episode: Episode
    environment: Environment | None = None
    remote: OpenEnvEpisode | None = None
    sessions: dict[str, Session] = field(default_factory=dict)  # its own MCP servers, by their tools' names
    prompt: Prompt = ""  # as the policy reads it
    opening: str = ""
    messages: list[Message] = field(default_factory=list)  # all that follows the prompt
    texts: list[str] = field(default_factory=list)  # each message as it was written
    reply: str = ""
    calls: Counter[str] = field(default_factory=Counter)
    failures: Counter[str] = field(default_factory=Counter)
    malformed_calls: int = 0
    observations_cut: int = 0
    reward: float | None = None
    copy: bytes | None = None

    def add(self, message: Message, text: str) -> None:
        self.messages.append(message)
        self.texts.append(text)

    @property
    def transcript(self) -> str:
        if isinstance(self.prompt, str):
            return "".join(self.texts)
        speakers = (" ".join(filter(None, [message["role"], message.get("name")])) for message in self.messages)
        return "\n".join(f"{speaker}: {text}" for speaker, text in zip(speakers, self.texts, strict=True))

    def trajectory(self, spec: "ToolLoopSpec") -> Trajectory:
        episode = self.episode
        assert episode.ending
        details = EpisodeDetails(
            ending=episode.ending,
            turns=len(episode.turns),
            longest_turn=max(len(turn.completion.ids) for turn in episode.turns),
            opening=self.opening,
            messages=self.messages,
            reply=self.reply,
            calls={name: self.calls[name] for name in spec.tool_names},
            failures={name: self.failures[name] for name in spec.tool_names},
            malformed_calls=self.malformed_calls if spec.tool_names else None,
            observations_cut=self.observations_cut,
            restarts=self.environment.restarts if self.environment else None,
            environment=self.copy,
        )
        scores = {spec.reward: self.remote.reward if self.remote else self.reward} if spec.reward else {}
        return replace(episode.trajectory(episode.request.text, self.transcript), episode=details, scores=scores)
