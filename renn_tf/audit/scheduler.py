"""Create one job per applicable pair of view and attack, and run the jobs on a thread pool.

A single small network cannot saturate the CPU, so attacks run concurrently.
"""

import logging
import math
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from typing import NamedTuple

from renn_tf.audit.attack import Attack, NotApplicable
from renn_tf.audit.attacks import list_attacks
from renn_tf.audit.evaluation.evaluator import Evaluator
from renn_tf.audit.records import AttackResult, Skipped
from renn_tf.audit.report.example_collection import add_reconstructions
from renn_tf.audit.report.example_images import Examples
from renn_tf.audit.simulation.context import View
from renn_tf.errors import RennError

log = logging.getLogger(__name__)

# A training step acquires the GIL several times, and would wait 5 ms each time at the default interval.
_SWITCH_INTERVAL_SECONDS = 5e-4


class Job(NamedTuple):
    """One attack on one view, with its name and title in the report."""

    name: str
    title: str
    attack: Attack
    evaluator: Evaluator


class JobResults(NamedTuple):
    """The results of the attacks that ran, and the attacks that were skipped, each in report order."""

    attacks: dict[str, AttackResult]
    skipped: dict[str, Skipped]


def run_attacks(
    evaluators: list[Evaluator], examples: Examples, attribute_names: list[str], thread_count: int
) -> JobResults:
    """Run every applicable attack on every view, and add their reconstructions to `examples`."""
    jobs = _create_jobs(evaluators)
    start_time = time.monotonic()
    results_by_name: dict[str, AttackResult | Skipped] = {}

    def run(job: Job) -> tuple[Job, AttackResult | Skipped]:
        return job, _run_job(job, examples, attribute_names)

    for job, result in map_unordered(run, _sort_jobs(jobs, thread_count), thread_count):
        results_by_name[job.name] = result
        context = job.evaluator.context
        if context.parent and all(
            view_job.name in results_by_name for view_job in jobs if view_job.evaluator is job.evaluator
        ):
            context.cache.clear()  # only the main view's attack models are reused
        if isinstance(result, AttackResult):
            seconds = time.monotonic() - start_time
            log.info("[%d/%d] %s (after %.0f s)", len(results_by_name), len(jobs), job.title, seconds)

    results = JobResults({}, {})
    for job in jobs:
        result = results_by_name[job.name]
        if isinstance(result, AttackResult):
            results.attacks[job.name] = result
        else:
            results.skipped[job.name] = result
    return results


def _create_jobs(evaluators: list[Evaluator]) -> list[Job]:
    """Return a job for each attack that applies to each view.

    On the default path of a one-server model, a job has its attack's name. Other jobs are named
    "VIEW/ATTACK".
    """
    jobs = []
    for evaluator in evaluators:
        view = evaluator.view
        for attack in list_attacks():
            if not _is_applicable(attack, view):
                continue
            if view.role == "control":
                jobs.append(Job(f"{view.name}/{attack.name}", view.title, attack, evaluator))
            elif evaluator is evaluators[0]:
                jobs.append(Job(attack.name, attack.title, attack, evaluator))
            else:
                title = f"{view.title}: {attack.title}"
                jobs.append(Job(f"{view.name}/{attack.name}", title, attack, evaluator))
    return jobs


def _is_applicable(attack: Attack, view: View) -> bool:
    if view.role == "other path":
        return attack.both_paths
    if view.role == "control":
        return attack.needs_key
    # A single server's share has no key to steal. The control view replaces the keyed attacks.
    return not (attack.needs_key and view.context.target.sends_shares)


def _sort_jobs(jobs: list[Job], thread_count: int) -> list[Job]:
    """Order `jobs` so that slow attacks start first and threads rarely block on each other.

    Attacks that are adjacent in the report share attack models, so they are interleaved far apart.
    """
    if thread_count == 1:
        return jobs
    stride = math.ceil(len(jobs) / thread_count)
    interleaved = [job for start in range(stride) for job in jobs[start::stride]]
    return sorted(interleaved, key=lambda job: not job.attack.slow)


def _run_job(job: Job, examples: Examples, attribute_names: list[str]) -> AttackResult | Skipped:
    attack = job.attack
    evaluator = job.evaluator
    try:
        if attack.needs_key:
            guess = attack.run(evaluator.context, evaluator.truth.phases)
        else:
            guess = attack.run(evaluator.context)
        # The paper's tables report the evaluation classifier's failure rate for the paper's attacks, so those
        # are scored on all reconstructions.
        estimates = evaluator.score(guess, classify_all=attack.group == "paper" and job.name == attack.name)
    except NotApplicable as reason:
        return Skipped(title=job.title, reason=str(reason))
    except (ArithmeticError, ValueError) as error:
        raise RennError(
            f"The attack {job.name!r} failed: {error}. There is no report, because one without this "
            "attack would understate the leak. Try another `seed`."
        ) from error
    add_reconstructions(examples, job.name, guess, evaluator.view)
    description = attack.description
    if evaluator.context.target.d == 1 and attack.without_rotation:
        description = attack.without_rotation
    attributes = evaluator.score_attributes(guess)
    return AttackResult(
        title=job.title,
        view=evaluator.view.name,
        description=description,
        group=attack.group,
        requests=attack.requests,
        attributes=dict(zip(attribute_names, attributes, strict=True)) if attributes else {},
        figures=estimates,
    )


def map_unordered[Item, Result](
    function: Callable[[Item], Result], items: Sequence[Item], thread_count: int
) -> Iterator[Result]:
    """Yield `function(item)` for each item in order of completion. An error cancels the pending items."""
    if thread_count == 1:
        yield from map(function, items)
        return
    previous_interval = sys.getswitchinterval()
    sys.setswitchinterval(_SWITCH_INTERVAL_SECONDS)
    pool = ThreadPoolExecutor(thread_count)
    try:
        futures = [pool.submit(function, item) for item in items]
        for future in as_completed(futures):
            yield future.result()
    finally:
        pool.shutdown(cancel_futures=True)
        sys.setswitchinterval(previous_interval)
