"""The critic: a language model's trunk with a value head."""

from collections.abc import Sequence

from torch import Tensor, nn
from transformers import PreTrainedModel

from .compute import Compute
from .packing import Ids, Packer


class Critic(nn.Module):
    def __init__(self, model: PreTrainedModel, compute: Compute) -> None:
        super().__init__()
        self.trunk = model.base_model
        self._compute = compute
        self._packer = Packer(model)
        width = self._packer.hidden_states(self._packer.batch([[0]], [1])).shape[-1]
        # Zero is the best first guess at a centred reward, and it needs no seed.
        self.head = nn.Linear(width, 1, device=model.device)
        for parameter in self.head.parameters():
            nn.init.zeros_(parameter)

    def forward(self, prompts: Sequence[Ids], responses: Sequence[Ids]) -> Tensor:
        """The value of the state before each response token; [tokens]."""
        with self._compute.autocast():
            hidden = self._packer.hidden_states(self._packer.before_each_token(prompts, responses))
        return self.head(hidden.float())[:, 0]
