import pytest

from renn_tf import RennError, facts, zoo
from tests.training.toy_problem import build_toy_model


@pytest.mark.parametrize(("name", "method"), [("lenet", "bounded"), ("cnn", "autogan")])
def test_build_rejects_too_few_bits_for_class_count(name, method):
    with pytest.raises(RennError, match=r"at least 3\.33 to distinguish 10 classes"):
        zoo.build(name, (8, 8, 1), 10, method, width=0.03, bits=3.3)


def test_convert_derives_minimum_bits_from_outputs():
    with pytest.raises(RennError, match="at least 3 to distinguish 8 classes"):
        build_toy_model("bounded", outputs=8, d=1, bits=2)
    assert build_toy_model("bounded", outputs=8, d=1, bits=3).guarantee()["bits"] == pytest.approx(3)
    with pytest.raises(RennError, match="at least 1 to predict even one label"):
        build_toy_model("bounded", outputs=8, activation="sigmoid", d=1, bits=0.5)


@pytest.mark.parametrize(("bits", "protects"), [(64, True), (64.5, False), (4000, False)])
def test_bound_above_64_bits_is_reported_as_no_protection(bits, protects):
    model = build_toy_model("bounded", d=1, bits=bits)
    assert facts.protects(model.guarantee()) == protects
    assert ("at most" in model.protection()) == protects
    assert model.protection().startswith("No protection") != protects
