import numpy as np
import pytest

from fl5g_shared.flows.reader import load_flows
from fl5g_shared.model.features import features
from fl5g_shared.model.graph import Graph
from fl5g_shared.model.host import OwnClass
from fl5g_shared.model.model import DEFAULT_MODEL, Model, verdicts_of
from fl5g_shared.model.parameters import ModelParameters
from fl5g_shared.training import export
from fl5g_shared.training.synthetic import synthetic_flows


@pytest.fixture(scope="module")
def model():
    return Model.load(DEFAULT_MODEL)


@pytest.mark.parametrize("files", ["5g-nidd/*.csv", "flows/benign/*.csv", "flows/attacks/*.csv"])
def test_the_shipped_int8_graph_gives_the_float_models_verdicts(data, model, files):
    flows = load_flows(data.glob(files))
    exact = model.probabilities(features(flows)).argmax(axis=1)
    assert model.int8 and np.mean(model.classify(flows).classes == exact) >= 0.999


def test_an_int8_graph_needs_enough_rows_that_all_but_a_few_agree(model):
    x = features(synthetic_flows(np.random.default_rng(1), 3000))
    exact = model.probabilities(x).argmax(axis=1)
    agreed = verdicts_of(model.int8, x).classes == exact

    def int8(rows):
        return export.quantised(model.weights, model.scaling, rows)

    assert np.array_equal(verdicts_of(Graph(int8(x[agreed])), x[agreed]).classes, exact[agreed])
    assert int8(x[agreed][:999]) is None
    assert int8(np.concatenate([x[agreed][:1000], x[~agreed][:2]])) is None


def test_one_file_holds_both_models_and_a_file_with_one_gets_the_shipped_host_model():
    plain = ModelParameters.of(Model.load(DEFAULT_MODEL))
    assert plain.host is None
    weights = {name: array / 2 for name, array in plain.host_in_use.weights.items()}
    classes = (OwnClass("Scraper", "abuse"),)
    host = ModelParameters.of(Model.load(plain.with_host(weights=weights, classes=classes).to_onnx())).host
    assert host.classes == classes
    assert all(np.array_equal(host.weights[name], weights[name]) for name in weights)
