"""Batches for a learner, and what it makes of them."""

from dataclasses import replace
from functools import partial

import numpy as np
import torch

from kleash.learner.dpo import Side
from kleash.learner.parallel import DataParallel
from kleash.learner.supervised import SupervisedLearner
from kleash.models.compute import Compute
from kleash.models.weights import laid_out_like, trainable, whole
from support.models import random_sequences
from support.responses import of_columns


def made_up_batch(lengths, samples=1):
    rng, rows = np.random.default_rng(0), [row // samples for row in range(len(lengths))]
    prompts = random_sequences(0, [2 + row % 3 for row in range(len(lengths))])
    columns = {
        "row": rows,
        "prompt_ids": [prompts[row] for row in rows],
        "completion_ids": random_sequences(1, lengths),
    }
    for name, mean in (("logprobs", -3.1), ("ref_logprobs", -3.1), ("values", 0)):
        columns[name] = [rng.normal(mean, 0.2, length).tolist() for length in lengths]
    columns |= {"reward": rng.normal(size=len(rows)), "kl": rng.random(len(rows)), "finished": [True] * len(rows)}
    return of_columns(columns)


def as_sides(samples):
    """With made-up log-probs of a reference."""
    return [Side(**vars(sample), ref_logprob=-3.0 * len(sample.actions)) for sample in samples]


def as_one_of(spec, rank, size, shards, precision="fp32"):
    engine = replace(spec.engine, parallel=DataParallel(rank, size, shards))
    return replace(spec, engine=engine).build(Compute(precision=precision))


def parameters_of(learner):
    optimizers = learner.engine.optimizers.items()
    return {
        f"{role}.{name}": tensor
        for role, optimizer in optimizers
        for name, tensor in trainable(optimizer.model).items()
    }


def dtypes_in_use(learner):
    """Is filled in with each parameter's dtype, as its module finds it in a forward pass."""
    seen = {}

    def note(prefix, module, *_):
        seen.update({name: weight.dtype for name, weight in module.named_parameters(prefix, recurse=False)})

    for role, model in learner.engine.models.items():
        for name, module in model.named_modules(prefix=role):
            module.register_forward_hook(partial(note, name))
    return seen


def gradients_and_update(learner, batch):
    """From a state in which no gradient is zero by construction, as LoRA's and a new value head's would be."""
    torch.manual_seed(0)
    parameters = parameters_of(learner)
    with torch.no_grad():
        for parameter in parameters.values():
            parameter.add_(laid_out_like(parameter, 0.02 * torch.randn(parameter.shape)))
    if isinstance(learner, SupervisedLearner):
        learner.evaluate(batch)
        learner.measure(batch)
    else:
        learner.backward(learner.prepare(batch))
    gradients = {name: whole(parameter.grad).clone() for name, parameter in parameters.items()}
    for parameter in parameters.values():
        parameter.grad = None
    update = learner.update(1, batch)
    return gradients, update, {name: whole(parameter).clone() for name, parameter in parameters.items()}


def state_bytes(learner, batch):
    """What this process holds of parameters, gradients and Adam's state, in the middle of a step."""
    learner.update(1, batch)
    learner.backward(learner.prepare(batch))
    parameters = list(parameters_of(learner).values())
    states = [state for optimizer in learner.engine.optimizers.values() for state in optimizer._adam.state.values()]
    tensors = [*parameters, *(one.grad for one in parameters), *(value for one in states for value in one.values())]
    storages = [(tensor.to_local() if hasattr(tensor, "to_local") else tensor).untyped_storage() for tensor in tensors]
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())
