"""`measure`: checks some sweeps, runs them as jobs, and gathers their values.

A *sweep* measures a metric under many *variants* of edits, and in the *baseline* with none of them.
On long sweeps the *difference form* multiplies a variant's difference from the baseline in half
precision, which is quicker but rounds. The *noise floor* is how far rounding may have moved an
effect.
"""

from collections.abc import Sequence

from causal.data.prompts import Prompts
from causal.engine.budget import require_memory
from causal.engine.call import Call
from causal.engine.checkpoints.folder import Record
from causal.engine.jobs.runner import run_jobs
from causal.engine.options import Estimate
from causal.engine.sweeps.generated import measure_generated
from causal.engine.sweeps.rounding_check import check_rounding
from causal.engine.sweeps.sweep_job import SweepJob, identity_of
from causal.engine.sweeps.sweep_table import SweepTable
from causal.engine.sweeps.variants import Listed, Measured, Sweep
from causal.engine.verbs import DryRun
from causal.hooks.edits import EditsLike, as_edits
from causal.metrics import Generated, MetricLike

_HOW_TO_SHRINK = (
    "Sweep fewer axes with by=, a part of the site, or a slice of the examples at a time."
)


def measure(call: Call, *sweeps: Sweep) -> list[Measured]:
    """Returns the metric in the baseline and under every variant, for each sweep.

    The sweeps have the same examples and kind of metric, and share one checkpoint. Only the first
    is checked for edits that can have no effect. On a dry run, this raises `DryRun`.
    """
    first = sweeps[0]
    # Such a metric is a judge of generated text, which needs decoding instead of one pass.
    if isinstance(first.metric, Generated):
        return measure_generated(call, sweeps, first.metric)
    call = call.sharing_rows()  # Passes may reuse the products of tokens that ran before.
    n_variants = sum(len(sweep.variants) for sweep in sweeps)
    n_examples = len(first.prompts)
    what = f"{n_variants:,} variants x {n_examples:,} examples"
    require_memory(n_variants * n_examples, what, _HOW_TO_SHRINK)

    with call.borrowed():  # This locks the model, and puts it in eval mode.
        jobs = [SweepJob(call, sweep) for sweep in sweeps]
        # A metric per token has several values for each example, which only the job knows: its
        # mask `scored` has an entry for each.
        n_values = n_variants * jobs[0].scored.size
        require_memory(n_values, f"{what}, token by token,", _HOW_TO_SHRINK)
        # A sweep asks for advice if its edits are the user's. The job then warns of a misleading
        # request, and returns whether it warned that an edit has no effect.
        has_warned = first.advise and jobs[0].advise()
        if call.options.dry_run:
            raise DryRun(_estimate(jobs, n_variants, n_examples, n_values))

    # A table collects one job's *records*, which are dicts of arrays with its number under "job".
    tables = [SweepTable(len(job.sweep.variants), job.scored, call.precision.name) for job in jobs]

    def fill_table(record: Record) -> None:
        tables[int(record["job"])].fill(record)

    run_jobs(call, jobs, fill_table, identity_of(jobs))
    # A method sets its sweeps' values against each other, so they share one noise floor.
    noise_floor = _mend_rounding(call, jobs, tables)
    # `cover` is empty if there are no edits. In half precision, a result warns of its rounding
    # noise instead.
    if first.advise and first.variants.cover and not call.precision.in_half and not has_warned:
        tables[0].warn_if_flat()

    results = []
    for job, table in zip(jobs, tables, strict=True):
        measured = table.measured(job.sweep, job.info())
        measured.info["noise_floor"] = noise_floor
        # These are the scored tokens as text, or `None` unless the metric is per token.
        measured.tokens = job.target_tokens()
        results.append(measured)
    return results


def _estimate(
    jobs: Sequence[SweepJob], n_variants: int, n_examples: int, n_values: int
) -> Estimate:
    """Returns the time and memory that the jobs would take, from a timed sample."""
    seconds = sum(job.seconds() for job in jobs)
    result_bytes = 8 * n_values
    peak = max(job.size.peak for job in jobs) + result_bytes
    return Estimate(n_variants, n_examples, peak, result_bytes, seconds, jobs[0].strategy.engine)


def _mend_rounding(call: Call, jobs: Sequence[SweepJob], tables: Sequence[SweepTable]) -> float:
    """Reruns exactly the variants that the difference form made too coarse.

    Returns the noise floor that holds after that.
    """
    # The last job's batch may still be cached, so the jobs are checked from last to first.
    checks = []
    for job, table in zip(reversed(jobs), reversed(tables), strict=True):
        # `rounded` says whether any of the table's variants ran in the difference form.
        checks.append(check_rounding(job, table.effects, table.rounded))
    checks.reverse()
    # Replicas may differ in the last bits of a check, and must all rerun the same variants.
    checks = call.ranks.first(checks)

    def mend_table(record: Record) -> None:
        tables[int(record["job"])].mend(record)

    if any(len(check.too_coarse) for check in checks):
        for job, check in zip(jobs, checks, strict=True):
            job.rerun_exactly(check.too_coarse)
        # The reruns get a subfolder of the checkpoint, apart from the values that they replace.
        exact_call = call.stage("float32").with_exact_products()
        run_jobs(exact_call, jobs, mend_table, identity_of(jobs))
    return max(check.floor for check in checks)


def baseline_of(
    call: Call,
    prompts: Prompts,
    metric: MetricLike,
    edits: EditsLike = (),
    advise: bool = True,
    per_token: bool = False,
) -> Measured:
    """Measures the metric under some edits, as the baseline of a sweep with no variants."""
    sweep = Sweep(prompts, Listed([]), metric, as_edits(edits), advise=advise, per_token=per_token)
    # With no variants a fast runner has nothing to skip. But the samples of a text share a prompt.
    if not isinstance(metric, Generated):
        call = call.sharing_rows().with_options(engine="plain")
    return measure(call, sweep)[0]
