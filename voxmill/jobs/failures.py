"""The one policy for failed cases: split the batch, drop the case, replan what needs them all."""

import logging
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Protocol, Self

from voxmill.cluster.tasks import CaseTaskError
from voxmill.errors import (
    CrashError,
    DamagedResultError,
    FatalError,
    NothingDoneError,
    VoxmillError,
)
from voxmill.jobs.plan import Planner, Steps, Task, call_reporting_notes

log = logging.getLogger("voxmill")

# For one location in the store. More indicate a faulty disk, which rebuilding cannot fix.
_MAX_REBUILDS = 8


class Named(Protocol):
    @property
    def name(self) -> str: ...


class JobInterrupt(Exception):
    """Unwinds a job without being any case's failure."""


class Replan(JobInterrupt):
    """Cases were dropped from work that needs all of its cases, which must be planned again."""


@dataclass(frozen=True)
class CaseFailure:
    """Why one case has no result. `message` names the case or its file."""

    case: str
    message: str

    @classmethod
    def from_error(cls, case: str, error: Exception) -> Self:
        """Attribute `error` to `case`, or raise it if no case can be its cause."""
        if isinstance(error, FatalError | DamagedResultError | JobInterrupt):
            raise error
        if isinstance(error, CrashError):
            return cls(case, f"{case}: {error}")
        if isinstance(error, VoxmillError):
            return cls(case, str(error))
        log.debug("Case %s failed", case, exc_info=error)
        return cls(case, f"{case}: {type(error).__name__}: {error}")


type Required = Literal["none", "any", "all"]
"""Which cases must succeed. Without "any" the job fails, and without "all" it is replanned."""


def drop_failures[T](
    planner: Planner, outcomes: Sequence[T | CaseFailure], required: Required = "any"
) -> list[T]:
    """Record the failures among `outcomes`, and return the other values."""
    failures = {item.case: item.message for item in outcomes if isinstance(item, CaseFailure)}
    planner.failures.update(failures)
    results = [item for item in outcomes if not isinstance(item, CaseFailure)]
    if required == "all" and failures:
        raise Replan
    if required == "any" and not results:
        raise NothingDoneError(planner.failures)
    return results


def catch_failure[T](case: str, steps: Steps[T]) -> Steps[T | CaseFailure]:
    """Run `steps`, and return an error as the failure of `case`."""
    try:
        return (yield from steps)
    except Exception as error:
        return CaseFailure.from_error(case, error)


def fork_cases[Case: Named, T](
    planner: Planner,
    cases: Sequence[Case],
    plan_case: Callable[[Case], Steps[T]],
    required: Required = "any",
    unit: str = "cases",
) -> Steps[list[T]]:
    """Run a job for each case, and return the results of those that succeed, in order."""
    outcomes = yield from planner.fork(
        unit, cases, lambda case: catch_failure(case.name, plan_case(case))
    )
    return drop_failures(planner, outcomes, required)


def map_cases[Case: Named, T](
    planner: Planner,
    name: str,
    function: Callable[[Case], T],
    cases: Sequence[Case],
    required: Required = "any",
    **options: Any,
) -> Steps[list[T]]:
    """Like `fork_cases`, for cases too small for a task each. `options` are those of `Task`."""

    def plan_batch(batch: Sequence[Case]) -> Steps[list[T | CaseFailure]]:
        task = Task(name, call_reporting_notes, _call_for_cases, function, batch, **options)
        return batch_planner.compute(task)

    with planner.group_notes() as batch_planner:
        batches = planner.split_into_batches(cases)
        outcomes = yield from _fork_batches(planner, "batches", batches, plan_batch)
    return drop_failures(planner, outcomes, required)


def require_all_cases[T](planner: Planner, steps: Steps[T]) -> Steps[T]:
    """Run `steps`. If a task that names its `case` fails, drop that case and replan."""
    try:
        return (yield from steps)
    except CaseTaskError as error:
        failure = CaseFailure.from_error(error.case, error.error)
    planner.failures[failure.case] = failure.message
    raise Replan


def replan_without_failures[Case: Named, T](
    planner: Planner, cases: Sequence[Case], plan_cases: Callable[[Sequence[Case]], Steps[T]]
) -> Steps[T]:
    """Run `plan_cases` on the cases that have not failed, until it completes.

    Each attempt finds the work of the earlier ones in the store.
    """

    def plan_remaining() -> Steps[T]:
        remaining = [case for case in cases if case.name not in planner.failures]
        if not remaining:
            raise NothingDoneError(planner.failures)
        return (yield from plan_cases(remaining))

    while True:
        try:
            return (yield from retry_if_damaged(plan_remaining))
        except Replan:
            log.debug("Replanning without %s", ", ".join(planner.failures))


def retry_if_damaged[T](plan_work: Callable[[], Steps[T]]) -> Steps[T]:
    """Run the work, and again whenever it met a damaged entry, which is invalidated by then."""
    counts: Counter[str] = Counter()
    while True:
        try:
            return (yield from plan_work())
        except DamagedResultError as error:
            location = str(error).partition(": ")[0]
            counts[location] += 1
            if counts[location] > _MAX_REBUILDS:
                raise VoxmillError(str(error)) from None


def call_for_case[T](case: str, function: Callable[..., T], *args: Any) -> T | CaseFailure:
    """Call `function`, and return an error as the failure of `case`."""
    try:
        return function(*args)
    except Exception as error:
        return CaseFailure.from_error(case, error)


def _fork_batches[Case: Named, T](
    planner: Planner,
    unit: str,
    batches: Sequence[Sequence[Case]],
    plan_batch: Callable[[Sequence[Case]], Steps[list[T | CaseFailure]]],
) -> Steps[list[T | CaseFailure]]:
    """Split a batch that crashes. A recursive closure would keep persisted tasks in a cycle."""

    def plan_or_split(batch: Sequence[Case]) -> Steps[list[T | CaseFailure]]:
        try:
            return (yield from plan_batch(batch))
        except CrashError as error:
            if len(batch) == 1:
                return [CaseFailure.from_error(batch[0].name, error)]
        return (yield from _fork_batches(planner, "cases", [[case] for case in batch], plan_batch))

    outcomes = yield from planner.fork(unit, batches, plan_or_split)
    return [outcome for batch in outcomes for outcome in batch]


def _call_for_cases[Case: Named, T](
    function: Callable[[Case], T], cases: Sequence[Case]
) -> list[T | CaseFailure]:
    return [call_for_case(case.name, function, case) for case in cases]
