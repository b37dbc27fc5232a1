"""Follows the steps and the saves of a process's PyTorch optimizers."""

from __future__ import annotations

import os
import threading
import weakref
from typing import Any

from gpuq_hook import calls, channel
from gpuq_hook.state import builds, compare, fingerprints, tensors, verdicts
from gpuq_hook.state.compare import Description, Match

FIRST_RATES = 3


class _Training:
    """The optimizers that train together, as a GAN's two do. A script may train several models in turn."""

    def __init__(self, index: int, number: int) -> None:
        self.index = index
        self.number = number
        """Like `index`, but it also counts the trainings that this attempt has skipped."""
        self.call = calls.current()
        self.earlier_steps = 0
        self.unfollowed: dict[str, Any] | None = None
        """The fingerprint of a save that no step has followed yet."""
        self.described: list[weakref.ref[Any]] = []
        self.resumed: Match | None = None
        """Kept until the second step."""
        self.has_saved_optimizer = False


class _Optimizer:
    """What is known of one optimizer."""

    def __init__(self, born_after: int) -> None:
        self.born_after = born_after
        """How many trainings had begun when it was made."""
        self.training: _Training | None = None
        self.steps = 0
        self.prior_rates: list[Any] = []
        self.first_rates: list[list[float]] = []
        """The rates with which the training began, in its first attempt."""


class Steps:
    """There is one in a process. A data loader that is forked from it finds it idle."""

    def __init__(self) -> None:
        self._known: weakref.WeakKeyDictionary[Any, _Optimizer] = weakref.WeakKeyDictionary()
        self._trainings: list[_Training] = []
        self._trained: dict[int, tuple[weakref.ref[Any], _Training]] = {}
        """By the id of an optimizer's first or last parameter."""
        self._last: _Training | None = None
        self._loaded: list[tuple[Any, Description]] = []
        self._stepper = (0, 0)
        self._is_saving = False
        self._saves_in_background = False
        self._has_missed_steps = self.is_broken = False
        verdicts.describe_loaded = self._describe_loaded

    def note_optimizer(self, optimizer: Any) -> _Optimizer:
        if optimizer not in self._known:
            self._known[optimizer] = _Optimizer(len(self._trainings))
        return self._known[optimizer]

    def note_load(self, optimizer: Any) -> None:
        """Holds on to the optimizer, since the program may end before any step."""
        if verdicts.has_records() and self.note_optimizer(optimizer).training is None:
            self._loaded = [*self._loaded[-7:], (optimizer, self._describe(optimizer))]

    def _describe_loaded(self) -> list[Description]:
        """As they were when they were loaded, and as they are now."""
        return [each for pair in self._loaded for each in (pair[1], self._describe(pair[0]))]

    def before_step(self, optimizer: Any, has_closure: bool) -> None:
        own = self._known.get(optimizer) or self.note_optimizer(optimizer)
        training = own.training
        if training is None or training.call is not calls.current():
            if not (has_closure or _has_gradients(optimizer)):
                return  # Some loaders take an empty step, only to make the optimizer's state.
            training = self._join(optimizer, own)
        elif training.resumed is not None and own.steps == 1:
            self._check_rate_again(training)
        if training.unfollowed is not None:
            self._follow(training)
        if self._is_saving:
            self._is_saving = False
            channel.tell("unsure" if self._saves_in_background else "saved")
        own.steps += 1
        own.prior_rates = tensors.rates_of(optimizer)
        if own.steps <= FIRST_RATES and not training.earlier_steps:
            own.first_rates.append(tensors.numbers(own.prior_rates))
        self._last = training

    def before_save(self, optimizer: Any = None) -> None:
        """Call when the job reads this optimizer's state, or else writes something that may be weights."""
        pid, thread = self._stepper
        if pid != os.getpid():
            if not pid and optimizer is not None and optimizer.state and not verdicts.has_records():
                self._note_unseen_steps()
            return
        if thread != threading.get_ident():
            self.note_background_save()
            return
        own = self._known.get(optimizer) if optimizer is not None else None
        training = own.training if own else self._last
        if training is None or not (members := self._members(training)):
            return
        if not self._is_saving:
            self._is_saving = True
            channel.tell("saving")
        training.has_saved_optimizer |= own is not None
        if training.unfollowed is None:
            step = training.earlier_steps + max(self._known[each].steps for each in members)
            view = [self._describe(each) for each in members]
            training.described = [weakref.ref(each) for each in members]
            training.unfollowed = fingerprints.record(view, step, training.number)
        if own is not None or training.call is None:
            has_state = any(each["has_state"] for each in training.unfollowed["views"][0])
            lacks = has_state and not training.has_saved_optimizer
            fingerprints.tell_plan(training.unfollowed, lacks_optimizer=lacks)

    def _note_unseen_steps(self) -> None:
        if not self._has_missed_steps:
            self._has_missed_steps = True
            channel.tell(
                "aside", why="gpuq cannot see its optimizer's steps, as inside torch.compile"
            )
            verdicts.note_training()

    def note_background_save(self) -> None:
        """From now on a step does not show that a save has ended."""
        if not self._saves_in_background:
            self._saves_in_background = True
            channel.tell("unsure")

    def _join(self, optimizer: Any, own: _Optimizer) -> _Training:
        """Finds the training of an optimizer that takes its first step."""
        parameters = tensors.parameters_of(optimizer)
        call = calls.current()
        shared = (self._trained.get(id(each)) for each in parameters)
        earlier = [each[1] for each in shared if each and each[0]() is not None]
        if own.born_after < len(self._trainings):  # It was there before the last training began.
            earlier.append(self._trainings[-1])
        training = next((each for each in earlier if each.call is call), None)
        own.steps = 0
        if training is None:
            training = self._begin(own)
        own.training = training
        for each in (*parameters[:1], *parameters[-1:]):
            self._trained[id(each)] = weakref.ref(each), training
        if training.resumed is not None:
            shape = tensors.outline(optimizer)["shape"]
            alike = (e for e in training.resumed.fingerprint["views"][0] if e["shape"] == shape)
            own.first_rates = next((each["first_rates"] for each in alike), [])
        return training

    def _begin(self, own: _Optimizer) -> _Training:
        training = _Training(
            len(self._trainings), self._trainings[-1].number + 1 if self._trainings else 0
        )
        self._trainings.append(training)
        self._stepper = os.getpid(), threading.get_ident()
        if verdicts.has_records():
            fresh = [each for each, known in self._known.items() if known is own or not known.steps]
            training.resumed = verdicts.judge(
                [*map(self._describe, fresh)], training.number, is_final=False
            )
            if training.resumed is not None:
                training.earlier_steps = training.resumed.fingerprint["step"]
                training.number = max(training.number, training.resumed.fingerprint["training"])
        self._loaded = []
        verdicts.note_training()
        channel.carefully(builds.note_first_step)
        return training

    def _check_rate_again(self, training: _Training) -> None:
        match, training.resumed = training.resumed, None
        assert match is not None
        present = [tensors.outline(each) for each in self._members(training)]
        if not compare.has_kept_its_rate(match, present):
            matched = [part for part in match.matched if part != compare.RATE]
            match = match._replace(missing=[*match.missing, compare.RATE], matched=matched)
        verdicts.announce(match)

    def _follow(self, training: _Training) -> None:
        fingerprint, training.unfollowed = training.unfollowed, None
        assert fingerprint is not None
        members = [reference() for reference in training.described]
        if None not in members:
            fingerprint["views"].append([self._describe(each) for each in members])
            fingerprints.send(fingerprint)

    def _members(self, training: _Training) -> list[Any]:
        """An optimizer that has been replaced by another for the same parameters is no member."""
        members = [each for each, known in self._known.items() if known.training is training]
        last = [id(each) for each in tensors.parameters_of(members[-1])] if members else []
        return [
            each
            for each in members
            if each is members[-1]
            or self._known[members[-1]].born_after <= training.index
            or id(tensors.parameters_of(each)[-1]) not in last
        ]

    def _describe(self, optimizer: Any) -> Description:
        own = self.note_optimizer(optimizer)
        rates = {"prior_rates": tensors.numbers(own.prior_rates), "first_rates": own.first_rates}
        return {**tensors.describe(optimizer), **rates}


def _has_gradients(optimizer: Any) -> bool:
    gradients = (each.grad for each in tensors.parameters_of(optimizer) if each.grad is not None)
    return any(each.is_sparse or bool(tensors.local(each).any()) for each in gradients)
