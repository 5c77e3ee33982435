import pytest

from benchmarks.speed import macs
from renn_tf import costs, zoo


def test_graph_macs_match_layer_macs():
    model = zoo.build("lenet", (16, 16, 3), 4, width=0.25)
    for submodel in (model.extractor, model.generator, model.processor):
        assert macs.count_graph_macs(
            macs.trace_function(submodel, (2, *submodel.input_shape[1:]))
        ) == 2 * costs.count_macs(submodel)
    model_costs = costs.measure(model)
    # `costs` omits the few multiplications of key generation.
    expected = pytest.approx(model_costs.device_macs + model_costs.server_macs, abs=2 * model.d**4)
    assert macs.count_graph_macs(macs.trace_function(model, (1, 16, 16, 3))) == expected
