"""`make bench-gradients`: on one fixed batch, kleash's gradient beside TRL's for the same method."""

import subprocess
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from entrants import PEERS, peer_title
from measuring import peer_python
from torch import Tensor, nn

from kleash.config.loading import load_settings
from kleash.config.sections import LoraSettings, Optimization
from kleash.data.layouts import Pair
from kleash.learner.dpo import DPO, DPOSpec, Side
from kleash.learner.engine import EngineSpec
from kleash.models.compute import Compute
from kleash.models.source import find_model
from kleash.recipes.addition import save_untrained_model
from kleash.storage.samples import Sample
from kleash.storage.trajectories import Trajectories
from kleash.trainer.online.plan import make_plan
from kleash.trainer.online.settings import TrainSettings

TOLERANCE = 1e-4
LENGTHS, GROUP, LIMIT, DPO_BETA = [1, 7, 3, 8, 2, 5, 4, 6], 4, 8, 0.3
# The same methods in the words of GRPOConfig. Its cap for CISPO is the ratio itself.
IN_TRL = {
    "grpo": {"loss_type": "grpo"},
    "dr_grpo": {"loss_type": "dr_grpo"},
    "dapo": {"loss_type": "dapo", "epsilon_high": 0.28},
    "gspo": {"loss_type": "grpo", "importance_sampling_level": "sequence", "epsilon": 3e-4, "epsilon_high": 4e-4},
    "cispo": {"loss_type": "cispo", "epsilon_high": 5.0},
}
PAIRS = [("12+3=", "15", "1=111"), ("4+4=", "8", "9"), ("40+31=", "71+0", "7"), ("1+1=", "2", "1111111")]


def gradient_of(model: nn.Module) -> dict[str, Tensor]:
    return {name: parameter.grad for name, parameter in model.named_parameters() if parameter.grad is not None}


def online(model: Path, algorithm: str) -> tuple[dict[str, Any], dict[str, Tensor], str]:
    """The batch for TRL, our gradient, and how many tokens lie beyond each clip."""
    rollout = {"batch_size": len(LENGTHS), "samples_per_prompt": GROUP, "max_new_tokens": LIMIT, "workers": 0}
    given = {"model": model, "prompts": ["1"], "reward": lambda completions: [], "eval.size": 0, "rollout": rollout}
    settings = load_settings(TrainSettings, given, {"algorithm": algorithm, "kl.beta": 0, "rollout": rollout})
    learner, random = (
        make_plan(settings, settings.load_prompts(), {}).learner.build(Compute()),
        np.random.default_rng(0),
    )
    rows = [number // GROUP for number in range(len(LENGTHS))]
    # Of one length: TRL pads prompts on the left, which would shift this model's absolute positions.
    prompts = random.integers(12, size=(max(rows) + 1, 4)).tolist()
    columns = {"row": rows, "prompt_ids": [prompts[row] for row in rows], "finished": [True] * len(rows)}
    columns["completion_ids"] = [random.integers(12, size=length).tolist() for length in LENGTHS]
    now = learner.policy.log_probs(list(map(Sample.of, columns["prompt_ids"], columns["completion_ids"])), 1.0)
    # Responses have moved up, down and hardly at all, with advantages of each sign, so that both clips bind.
    advantages = torch.tensor([1.0, -0.5, -1.5, 0.7, 0.3, -0.8, 1.2, -0.4])
    drift, lengths = torch.tensor([0.5, 0.5, -0.5, -0.5, 0, 0, 1.5, -1.5]), torch.tensor(LENGTHS)
    noise = torch.tensor(random.normal(0, 0.4, len(now))).float()
    old = now - drift.repeat_interleave(lengths) - torch.cat([part - part.mean() for part in noise.split(LENGTHS)])
    columns |= {"logprobs": [part.tolist() for part in old.split(LENGTHS)], "reward": random.random(len(rows))}
    batch = Trajectories.from_table(pa.table(columns))
    experience, per_token = learner.prepare(batch), advantages.repeat_interleave(lengths)
    learner.backward(replace(experience, targets=replace(experience.targets, advantages=per_token)))
    ratio, ppo = (experience.response_means(now - old) if algorithm == "gspo" else now - old).exp(), settings.ppo
    below = int(((ratio < 1 - ppo.clip) & (per_token < 0)).sum())
    above = int(((ratio > 1 + (ppo.clip_high or ppo.clip)) & (per_token > 0)).sum())
    if not below or not above:
        sys.exit(f"In the batch for {algorithm}, a clip doesn't bind.")
    case = {key: columns[key] for key in ("prompt_ids", "completion_ids", "logprobs")}
    case |= {"advantages": advantages, "config": {"max_completion_length": LIMIT, **IN_TRL[algorithm]}}
    bound = f"{above} above" if algorithm == "cispo" else f"{below} below, {above} above"
    return case, gradient_of(learner.policy.model), f"{bound}, of {len(now)}"


def offline(model: Path, reference: Path) -> tuple[dict[str, Any], dict[str, Tensor], str]:
    """Each trainer tokenises the pairs for itself."""
    engine = EngineSpec(Optimization(lr=1e-5), LoraSettings(), 1, 0, 16, False)
    tasks = [DPO(find_model(str(folder)), 16, DPO_BETA, "sigmoid") for folder in (model, reference)]
    learner, frozen = (DPOSpec(engine, task).build(Compute()) for task in tasks)
    pairs = [Pair(prompt, prompt + chosen, prompt + rejected) for prompt, chosen, rejected in PAIRS]
    samples = [sample for pair in pairs for sample in tasks[0].encoder()(pair)[0]]
    known = zip(samples, frozen.log_probs(samples), strict=True)
    learner.measure([Side(**vars(sample), ref_logprob=logprob) for sample, logprob in known])
    case = {"pairs": PAIRS, "reference": str(reference), "config": {"beta": DPO_BETA}}
    return case, gradient_of(learner.engine.optimizers["model"].model), ""


def differences(folder: Path) -> Iterator[tuple[str, str, float]]:
    model, reference = (save_untrained_model(folder / f"model-{seed}", seed) for seed in (0, 1))
    ours = {name: online(model, name) for name in IN_TRL} | {"dpo": offline(model, reference)}
    torch.save({name: case for name, (case, *_) in ours.items()}, folder / "cases.pt")
    script = Path(__file__).with_name("trl_gradients.py")
    subprocess.run([peer_python("grpo", PEERS["grpo"]), script, model, folder], check=True, stdout=sys.stderr)
    for name, theirs in torch.load(folder / "gradients.pt").items():
        _, gradient, note = ours[name]
        flat, other = (
            torch.cat([parts[key].flatten() for key in {*gradient, *theirs}]) for parts in (gradient, theirs)
        )
        yield name, note, float((flat - other).norm() / other.norm())


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        rows = list(differences(Path(folder)))
    print(
        f"Against {peer_title('grpo')}.\n\n| | Tokens at which a clip binds | ‖ours − TRL's‖ / ‖TRL's‖ |\n|---|---|---|"
    )
    print(*(f"| `{name}` | {note} | {difference:.1e} |" for name, note, difference in rows), sep="\n")
    if not all(difference <= TOLERANCE for *_, difference in rows):
        sys.exit(f"A gradient differs by more than {TOLERANCE:g}.")


if __name__ == "__main__":
    main()
