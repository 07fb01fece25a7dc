"""Start or continue a run on a fixed dataset: check the model, start the learners, run the loop, save the model."""

import hashlib
import logging
import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from datetime import date
from functools import partial
from typing import Any, Generic, TypeVar

from ..config.loading import to_yaml
from ..config.supervised import RewardModelSettings, SFTSettings, SupervisedSettings
from ..config.versions import versions
from ..data.conversations import plain_text, variables_of, with_date
from ..data.prompts import Examples
from ..learner.reward_model import RewardModelTraining
from ..learner.sft import SFT, PolicyTask
from ..learner.supervised import MODEL, Encoder, SupervisedSpec, SupervisedTask
from ..models.chat_checks import check_replies, warn_of_plain_text, warn_of_unread_parts
from ..models.export import export
from ..models.source import ModelSource, check_can_be_a_base, find_model
from ..models.text import Vocabulary
from ..monitor.callbacks import Callback
from ..storage.checkpoints import Checkpoint
from ..storage.files import new_model_files, write_file
from ..storage.live import LiveRun
from ..storage.run_folder import RunFolder
from ..storage.samples import Sample
from .defaults import compute_for, supervised_defaults
from .plan import check_same_inputs, engine_spec
from .session import Session, open_session
from .supervised_loop import SupervisedLoop

log = logging.getLogger(__name__)

Settings = TypeVar("Settings", bound=SupervisedSettings)


class SupervisedRun(ABC, Generic[Settings]):
    def __init__(self, settings: Settings, examples: Examples, recorded: Mapping[str, Any]) -> None:
        """Checks the model and the examples. `recorded` is what a resumed run was made from."""
        self.settings, self.examples, self.iterations = (
            settings,
            examples,
            settings.iterations_over(len(examples.training)),
        )
        revision = recorded.get("revisions", {}).get(settings.model)
        self.task = self._task(find_model(settings.model, settings.trust_remote_code, revision))
        check_can_be_a_base(self.task.model, settings.lora)
        self._today = date.fromisoformat(recorded["date"]) if recorded.get("date") else date.today()
        self.encode: Encoder = partial(_encode_on, self._today, self.task.encoder())
        _check_examples(self.task, [*examples.training, *examples.held_out])
        if settings.eval.size and not examples.held_out:
            log.warning(
                "Too few rows to hold any out, so there is no evaluation of the loss. Set eval.data to have one."
            )

    def start(self, callbacks: Sequence[Callback]) -> None:
        out = self.settings.out
        assert out
        with open_session(self.settings) as session:
            self._size(session)
            summary = {"start": None, "end": None, "command": self.settings.command, "made_from": self.made_from()}
            with RunFolder.create(out, to_yaml(self.settings), summary) as folder, folder.noting_failure():
                self._run(session, folder, None, callbacks)

    def resume(self, folder: RunFolder, checkpoint: Checkpoint | None, callbacks: Sequence[Callback]) -> None:
        check_same_inputs(folder.run.summary["made_from"], self.made_from(), self.settings.model)
        with open_session(self.settings) as session:
            self._size(session)
            log.info("Resuming %s after iteration %d.", folder.path, checkpoint.iteration if checkpoint else 0)
            self._run(session, folder, checkpoint, callbacks)

    def made_from(self) -> dict[str, Any]:
        model = self.task.model
        return {
            "model": model.fingerprint,
            "examples": f"sha256:{_digest(self.examples.training)}",
            "revisions": {model.name: model.revision} if model.revision else {},
            "versions": versions(),
            "date": self._today.isoformat(),
            "chat": any(isinstance(example.prompt, list) for example in self.examples.training),
        }

    @abstractmethod
    def _task(self, model: ModelSource) -> SupervisedTask: ...

    def _spec(self) -> SupervisedSpec:
        return SupervisedSpec(engine_spec(self.settings, self.settings, self.settings, self.iterations), self.task)

    def _size(self, session: Session, reserved: float = 0) -> None:
        training = self.examples.training
        some = training[:: math.ceil(len(training) / 64)]
        mean_tokens = sum(sample.tokens for example in some for sample in self.encode(example)[0]) / len(some)
        tokens = self.iterations * min(self.settings.batch_size, len(training)) * mean_tokens
        self.settings = supervised_defaults(self.settings, self.task, tokens, session, reserved)

    def _new_loop(self, *arguments: Any) -> SupervisedLoop:
        return SupervisedLoop(*arguments)

    @contextmanager
    def _loop(self, session: Session, folder: RunFolder) -> Iterator[SupervisedLoop]:
        spec, compute = self._spec(), compute_for(self.settings, session.device)
        with session.learners(self.settings, compute, spec, LiveRun(folder.path)) as learner:
            yield self._new_loop(self.settings, spec, self.encode, self.examples, folder, learner)

    def _run(
        self, session: Session, folder: RunFolder, checkpoint: Checkpoint | None, callbacks: Sequence[Callback]
    ) -> None:
        with ExitStack() as noting:
            # The folder stays as it was until the learners are up: a resume that can't start changes nothing.
            with self._loop(session, folder) as loop:
                noting.enter_context(folder.noting_failure())
                write_file(folder.path / "config.yaml", to_yaml(self.settings))
                folder.update_summary(made_from=self.made_from())
                status = loop.run(checkpoint, callbacks, session.interrupts)
            folder.update_summary(shortened=len(loop.shortened))
            self._finish(folder, status)
        if loop.shortened:
            log.warning("%d examples were shortened to fit max_tokens or the model.", len(loop.shortened))
        if status == "interrupted":
            saved = f"The model so far is saved in {folder.path}. " if folder.run.summary["iterations"] else ""
            log.warning("%sContinue with `kleash resume %s`.", saved, folder.path)

    def _finish(self, folder: RunFolder, status: str) -> None:
        if done := folder.run.summary["iterations"]:
            task, files = self.task, folder.checkpoints.model_files(done, MODEL)
            with new_model_files(folder.path) as scratch:
                export(scratch, task.load_untrained(), task.model, self.settings.lora, files)
        folder.update_summary(status=status)


class SFTRun(SupervisedRun[SFTSettings]):
    def _task(self, model: ModelSource) -> SupervisedTask:
        return SFT(model, self.settings.max_tokens)


class RewardModelRun(SupervisedRun[RewardModelSettings]):
    def _task(self, model: ModelSource) -> SupervisedTask:
        settings = self.settings
        return RewardModelTraining(model, settings.max_tokens, settings.center_coef, settings.lm_coef, settings.seed)


def _encode_on(today: date, encode: Encoder, example: Any) -> tuple[list[Sample], bool]:
    return encode(example._make(with_date(part, today) for part in example))


def _check_examples(task: SupervisedTask, examples: Sequence[Any]) -> None:
    tokenizer = task.model.tokenizer()
    vocabulary, is_policy = Vocabulary(task.model, tokenizer), isinstance(task, PolicyTask)
    if isinstance(task, PolicyTask):
        examples = [reply for example in examples for reply in task.demonstrations(example)]
    for example in examples if vocabulary.lacks_added_tokens else ():
        for part in (example.prompt, example.completion_text) if is_policy else example:
            vocabulary.check_text(plain_text(part))
    if is_policy:
        warn_of_plain_text(tokenizer, (example.prompt for example in examples))
        warn_of_unread_parts(tokenizer, (example.prompt for example in examples))
        check_replies(tokenizer, examples)
    elif tokenizer.chat_template:
        warn_of_unread_parts(tokenizer, (side for pair in examples for side in (pair.chosen, pair.rejected)))
    elif names := {name for pair in examples for name in variables_of(pair.prompt)}:
        log.warning("%s has no chat template, so %s will not be used.", task.model.name, ", ".join(sorted(names)))


def _digest(examples: Sequence[Any]) -> str:
    digest = hashlib.sha256()
    for example in examples:
        digest.update(ascii(tuple(example)).encode())
        if variables := variables_of(example.prompt):
            digest.update(ascii(variables).encode())
    return digest.hexdigest()
