"""Works through a list of runs. A few alternate on one stream, so that each hides the others' exchanges."""

import sys
import time
import traceback
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from jsonl import Row

from .study import Run, parse, tuned_rate
from .training import Recipe, Trainer

# These guesses for an H100 only decide whether a run can end in time. Measurements correct them.
STEP_SECONDS = {"gpt": 8.5e-3, "cnn": 2.5e-3}
PRIOR_SECONDS = 5  # The guesses weigh as much as this much measured time.


def say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


class Scheduler:
    """`start` makes a run's trainer, and `save` stores a finished one and returns its row."""

    def __init__(
        self,
        recipes: dict[str, Recipe],
        rows: list[Row],
        start: Callable[[Run], Trainer],
        save: Callable[[Trainer], Row],
    ) -> None:
        self.waiting: list[Run] = []
        self.failed: list[Run] = []
        self._recipes, self._rows, self._start, self._save = recipes, rows, start, save
        self._active: list[Trainer] = []
        self._spent = self._expected = float(PRIOR_SECONDS)

    def work(self, runs: list[Run], at_once: int, deadline: float) -> None:
        """Afterwards `waiting` has the runs for which there was no time, or no tuned rate."""
        self.waiting = list(dict.fromkeys(runs))
        while True:
            while len(self._active) < at_once and (run := self._take_next(deadline)):
                self._attempt(run, partial(self._admit, run))
            if not self._active:
                return
            count = len(self._active)
            while len(self._active) == count and time.monotonic() < deadline:
                for trainer in list(self._active):
                    self._attempt(trainer.run, partial(self._advance, trainer))
            if time.monotonic() >= deadline:
                for trainer in list(self._active):
                    say(f"{trainer.run}: out of time after {trainer.steps_done} steps")
                    self.waiting.append(trainer.run)
                    self._retire(trainer)

    def _take_next(self, deadline: float) -> Run | None:
        known = {parse(row["run"]) for row in self._rows} | {each.run for each in self._active}
        known.update(self.failed)
        self.waiting = [run for run in self.waiting if self._with_rate(run) not in known]
        for listed in self.waiting:
            run = self._with_rate(listed)
            if run.rate is not None and self._fits(run, deadline):
                self.waiting.remove(listed)
                return run
        return None

    def _with_rate(self, run: Run) -> Run:
        """The tuned rate is known only once all of dense's sweep has ended."""
        if run.rate is not None:
            return run
        done = {parse(row["run"]) for row in self._rows}
        unfinished = {*self.waiting, *(each.run for each in self._active)} - done
        if any(other.is_in_sweep and other.task == run.task for other in unfinished):
            return run
        return replace(run, rate=tuned_rate(self._rows, run.task))

    def _fits(self, run: Run, deadline: float) -> bool:
        left = [(each.run.model, each.recipe.steps - each.steps_done) for each in self._active]
        left.append((run.model, self._recipes[run.model].steps))
        expected = sum(STEP_SECONDS[model] * steps for model, steps in left)
        return time.monotonic() + 1.05 * expected * self._spent / self._expected + 1 < deadline

    def _admit(self, run: Run) -> None:
        self._active.append(trainer := self._start(run))
        trainer.begin_step()

    def _advance(self, trainer: Trainer) -> None:
        began = time.monotonic()
        trainer.end_step()
        if trainer.steps_done < trainer.recipe.steps:
            trainer.begin_step()
        else:
            self._rows.append(self._save(trainer))
            self._retire(trainer)
        self._spent += time.monotonic() - began
        self._expected += STEP_SECONDS[trainer.run.model]

    def _retire(self, trainer: Trainer) -> None:
        self._active.remove(trainer)
        trainer.close()

    def _attempt(self, run: Run, work: Callable[[], None]) -> None:
        try:
            work()
        except Exception:
            say(f"{run} failed:\n{traceback.format_exc(limit=-4)}")
            self.failed.append(run)
            for trainer in [each for each in self._active if each.run == run]:
                self._retire(trainer)
