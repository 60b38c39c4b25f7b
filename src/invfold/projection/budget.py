"""How much training there is to spend, in seconds or in optimiser steps."""

import math
import time
from collections.abc import Iterator
from dataclasses import dataclass

from invfold.errors import InvfoldError
from invfold.limits import finite_number, whole_number

_STEPS_PER_SECOND = 80  # Of one processor core; only used to size the data that a budget can use.


@dataclass(frozen=True)
class Budget:
    """Either a number of steps, or `seconds` from the moment `began`."""

    steps: int | None
    seconds: float
    began: float

    @staticmethod
    def of(minutes: float | None, steps: int | None) -> "Budget":
        if minutes is not None and steps is not None:
            raise InvfoldError("Got both minutes and steps. Give one budget.")
        if steps is not None:
            steps = whole_number("steps", steps, 1)
            return Budget(steps, steps / _STEPS_PER_SECOND, time.monotonic())
        minutes = 10 if minutes is None else finite_number("minutes", minutes, positive=True)
        return Budget(None, 60 * minutes, time.monotonic())

    @property
    def elapsed(self) -> float:
        return time.monotonic() - self.began

    @property
    def expected_steps(self) -> int:
        return self.steps or math.ceil(self.seconds * _STEPS_PER_SECOND)

    def within(self, share: float) -> bool:
        """Whether under this share of the time is spent. A budget in steps never looks at the clock."""
        return self.steps is not None or self.elapsed < share * self.seconds

    def resumed(self, spent: float) -> "Budget":
        return Budget(self.steps, self.seconds, self.began - spent)

    def for_stage(self, k: int, stages: int) -> "Budget":
        """Stage k's equal share of what is left."""
        if self.steps is not None:
            return Budget.of(None, self.steps * k // stages - self.steps * (k - 1) // stages)
        return Budget(None, max(self.seconds - self.elapsed, 0) / (stages - k + 1), time.monotonic())

    def fractions(self) -> Iterator[float]:
        """Before each step, how far the fit has come: 0 at first, and 1 or more once it must stop."""
        if self.steps is not None:
            yield from (step / self.steps for step in range(self.steps + 1))
            return
        start, end = self.elapsed, 0.96 * self.seconds  # The rest is for choosing the step and saving.
        yield 0.0
        while True:
            yield (self.elapsed - start) / max(end - start, 1e-9)
