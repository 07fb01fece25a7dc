"""The critic: a language model's trunk with a value head."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from ..config.errors import InputError
from .compute import Compute
from .packing import Ids, Packer
from .source import ModelSource, is_causal


class Critic(nn.Module):
    def __init__(self, model: PreTrainedModel, compute: Compute) -> None:
        """`model` is a causal model, or a reward model whose head gives the critic its start."""
        super().__init__()
        self.trunk = model.base_model
        self._compute = compute
        self._packer = Packer(model)
        self._reward_head: Tensor | None = getattr(getattr(model, "score", None), "weight", None)
        with torch.no_grad():
            width = self._packer.hidden_states(self._packer.batch([[0]], [1])).shape[-1]
        # Zero is the best first guess at a centred reward, and it needs no seed.
        self.head = nn.Linear(width, 1, device=model.device)
        for parameter in self.head.parameters():
            nn.init.zeros_(parameter)

    @torch.no_grad()
    def start_as_reward_model(self, gain: float, offset: float) -> None:
        """Predict `gain · score + offset`, the score in the units that PPO has shaped it to."""
        if self._reward_head is not None:
            self.head.weight.copy_(gain * self._reward_head)
            self.head.bias.copy_(torch.tensor(offset))

    def forward(self, prompts: Sequence[Ids], responses: Sequence[Ids]) -> Tensor:
        """The value of the state before each response token; [tokens]."""
        with self._compute.autocast():
            hidden = self._packer.hidden_states(self._packer.before_each_token(prompts, responses))
        return self.head(hidden.float())[:, 0]


def check_can_be_critic(reward: ModelSource, policy: ModelSource) -> None:
    config = reward.config()
    if (
        not is_causal(config)
        or config.num_labels != 1
        or reward.tokenizer().get_vocab() != policy.tokenizer().get_vocab()
    ):
        raise InputError(
            f"ppo.critic_from=reward needs a causal reward model with one output and the policy's tokenizer, and "
            f"{reward.name} is not one. `kleash reward model={policy.name}` trains one."
        )
