"""The sampler protocol: plain data in and out, and a kind of sampler that kleash doesn't have."""

import pickle
from contextlib import closing, contextmanager, nullcontext

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

from kleash.api import InputError, train
from kleash.data.order import Stream, generator
from kleash.models.checks import FastPaths
from kleash.models.compute import Compute
from kleash.rollout_workers.engine.native import NativeSampler
from kleash.rollout_workers.sampler import ENGINES, Completion, Seed
from support.quick_tools import quick_tools
from support.responses import columns_of
from support.runs import plan_of, shard_of


class WholePassSampler:
    """A plain transformers forward pass for each token. It gets its requests as another process would."""

    policy = None

    def __init__(self, spec, compute):
        self._model = AutoModelForCausalLM.from_pretrained(spec.model.name)
        self._tokenizer = spec.model.tokenizer()

    @contextmanager
    def load(self, version):
        for name, view in (item for part in version for item in part.views().items()):
            self._model.get_parameter(name.removeprefix("model.")).data.copy_(view)
        yield

    @torch.no_grad()
    def generate(self, requests):
        return pickle.loads(pickle.dumps([self._complete(request) for request in pickle.loads(pickle.dumps(requests))]))

    def _complete(self, request):
        ids, logprobs = [], []
        for uniform in request.seed.uniform(request.max_tokens):
            distribution = self._model(torch.tensor([request.prefix + ids])).logits[0, -1].log_softmax(-1)
            ids.append(int((distribution.exp().cumsum(0) <= uniform).sum()))
            logprobs.append(float(distribution[ids[-1]]))
            if request.stops.are_met(self._tokenizer, ids):
                return Completion(ids, logprobs, stopped=True)
        return Completion(ids, logprobs, stopped=False)

    def forget(self, sequences):
        pass

    def fast_paths(self):
        return FastPaths()

    def close(self):
        pass


def test_a_new_kind_of_sampler_is_one_class_and_one_line(task, monkeypatch):
    monkeypatch.setitem(ENGINES, "whole_pass", f"{__name__}:WholePassSampler")
    native, plugged = (plan_of(task, {"rollout": {"engine": name, "stop": "a"}}) for name in ("native", "whole_pass"))
    learner = native.learner.build(Compute())
    learner.policy.model.transformer.ln_f.weight.data *= 3
    version = list(learner.publish())
    expected, found = (plan.worker.build(Compute()).run(shard_of(plan, 16), version) for plan in (native, plugged))
    expected, found = columns_of(expected), columns_of(found)
    for column in ("completion_ids", "finished", "reward/likes_a"):
        assert found[column] == expected[column]
    assert np.concatenate(found["logprobs"]) == pytest.approx(np.concatenate(expected["logprobs"]), abs=1e-4)
    assert np.mean(found["kl"]) > 0.1


def test_an_unknown_engine_is_refused_before_ray_starts_and_the_known_ones_are_named(task, tmp_path, monkeypatch):
    monkeypatch.setattr("kleash.cluster.connection.connect", None)
    with pytest.raises(InputError, match=r"rollout\.engine: there is no engine 'natvie'\. Choose from: native"):
        train(task, out=tmp_path / "run", rollout={"engine": "natvie", "workers": 1})


def test_each_turn_of_an_episode_has_numbers_of_its_own():
    turns = [Seed(7, Stream.SAMPLE, 3, 2, 1, turn).uniform(5) for turn in ((), (9, 0), (9, 1), (8, 0))]
    assert turns[0].tolist() == generator(7, Stream.SAMPLE, 3, 2, 1).random(5).tolist()
    assert len(set(np.concatenate(turns))) == 20


@pytest.mark.parametrize("fails", [False, True])
@quick_tools()
def test_keys_and_values_are_kept_only_for_episodes_that_go_on(agent_task, monkeypatch, fails):
    plan, generate, kept = plan_of(agent_task), NativeSampler.generate, []

    def watched(sampler, requests):
        kept.append(len(sampler._pasts))
        assert sampler._pasts.keys() <= {request.sequence for request in requests}
        if fails and sampler._pasts:
            raise MemoryError
        return generate(sampler, requests)

    monkeypatch.setattr(NativeSampler, "generate", watched)
    with closing(plan.worker.build(Compute())) as worker:
        with pytest.raises(MemoryError) if fails else nullcontext():
            worker.run(shard_of(plan, 16))
        assert kept[0] == len(worker._sampler._pasts) == 0 < kept[1] < 16
