import pytest

from renn_tf.audit.evaluation.summary import select_strongest
from renn_tf.audit.records import AttackResult, Figure


def make_figure(value, validation=None):
    interval = {"low": value - 0.02, "high": value + 0.02}
    return Figure(value=value, **interval, std=0.1, baseline=0.3, count=100, validation=validation or value)


def make_result(group, requests, rmse, accuracy, validation=None):
    estimates = {
        "reconstruction_rmse": make_figure(rmse),
        "label_accuracy": make_figure(accuracy, validation),
    }
    return AttackResult(title="", view="", description="", group=group, requests=requests, figures=estimates)


ATTACKS = {
    "weak": make_result("paper", 1, 0.3, 0.6),
    "strong": make_result("stronger", 1, 0.1, 0.5),
    "twice": make_result("repeated", 2, 0.05, 0.2),
    "keyed": make_result("keyed", 1, 0.2, 0.9),
}


@pytest.mark.parametrize(
    ("options", "winners"),
    [({}, ["strong", "weak"]), ({"requests": 2}, ["twice", "weak"]), ({"keyed": True}, ["strong", "keyed"])],
)
def test_select_strongest_respects_attacker_access(options, winners):
    assert [estimate.attack for estimate in select_strongest(ATTACKS, **options).values()] == winners


@pytest.mark.parametrize(("on_test", "winner"), [(0.53, "chosen"), (0.55, "other")])
def test_select_strongest_uses_validation_unless_test_intervals_are_disjoint(on_test, winner):
    attacks = {
        "other": make_result("paper", 1, 0.3, on_test, 0.4),
        "chosen": make_result("paper", 1, 0.3, 0.5, 0.6),
    }
    assert select_strongest(attacks)["label_accuracy"].attack == winner
