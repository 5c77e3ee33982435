import pytest

from benchmarks.claims import renn_paper
from tests.experiments.fake_results import make_result


def get_verdict(statement, **variants):
    claims = renn_paper.evaluate_claims(
        {f"lenet-cifar10-{name}": value for name, value in variants.items()}, {}
    )
    (claim,) = (claim for claim in claims if statement in claim.statement)
    return claim.verdict


@pytest.mark.parametrize(
    ("d3", "d5", "expected"),
    [
        (0.81, 0.82, "Holds"),
        (0.81, 0.70, "Holds only in part"),
        (0.81, 0.79, "Holds where we can tell"),
        (0.795, 0.785, "Too close to call"),
        (0.79, 0.70, "Does not hold"),
    ],
)
def test_verdict_accounts_for_sampling_error(d3, d5, expected):
    assert (
        get_verdict("costs little accuracy", plain=make_result(0.8), d3=make_result(d3), d5=make_result(d5))
        == expected
    )


def test_privacy_claim_is_refutable_but_never_confirmed():
    assert get_verdict("recover the input", d3=make_result(candidate=0.1)) == "Does not hold"
    assert get_verdict("recover the input", d3=make_result(candidate=0.215)) == "Too close to call"
    assert get_verdict("no information", d3=make_result(gallery=0.05)) == "Does not hold"
    assert get_verdict("no information", d3=make_result(gallery=0.003)) == "Too close to call"


def test_claims_ignore_unequal_budgets_and_tiny_or_missing_audits():
    assert (
        get_verdict("costs little accuracy", plain=make_result(0.8), d3=make_result(0.9, epochs=50))
        == "Not measured"
    )
    assert (
        get_verdict("costs little accuracy", plain=make_result(0.8, width=0.5), d3=make_result(0.9))
        == "Not measured"
    )
    assert get_verdict("recover the input", d3=make_result(candidate=0.22, effort="tiny")) == "Not measured"
    assert get_verdict("recover the input", d3=make_result(audited=False)) == "Not measured"


def test_short_run_counts_for_leakage_but_not_accuracy():
    short_runs = {"plain": make_result(0.3, epochs=4), "d3_recipe": make_result(0.4, epochs=4)}
    assert get_verdict("costs little accuracy", **short_runs) == "Not measured"
    assert get_verdict("recover the input", **short_runs) == "Does not hold"
