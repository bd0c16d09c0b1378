import json

import numpy as np
import onnx
import pytest
from msgspec.structs import replace

from fl5g_shared.errors import ModelError
from fl5g_shared.flows.batch import Flows
from fl5g_shared.model.drift import Baseline, Drift
from fl5g_shared.model.features import features
from fl5g_shared.model.model import (
    DEFAULT_MODEL,
    FALLBACK_THRESHOLD,
    MAX_MODEL_BYTES,
    Model,
    load_live,
    metadata,
)
from fl5g_shared.model.scores import Scores
from fl5g_shared.model.weights import initial_weights
from fl5g_shared.training.synthetic import synthetic_class, synthetic_flows


@pytest.fixture(scope="module")
def model():
    return load_live(DEFAULT_MODEL)


def described_as(described):
    proto = onnx.load(DEFAULT_MODEL)
    onnx.helper.set_model_props(proto, described)
    return proto.SerializeToString()


def test_verdicts_do_not_depend_on_the_batch(model):
    flows = synthetic_flows(np.random.default_rng(0), 300)
    whole = model.classify(flows)
    for size in (1, 7, 1025):
        parts = [model.classify(flows.take(slice(at, at + size))) for at in range(0, len(flows), size)]
        assert np.array_equal(np.concatenate([part.classes for part in parts]), whole.classes)
        assert np.array_equal(np.concatenate([part.confidence for part in parts]), whole.confidence)
    exact = model.probabilities(features(flows)).max(axis=1)
    unsure = whole.confidence < FALLBACK_THRESHOLD
    assert unsure.any() and np.array_equal(whole.confidence[unsure], exact[unsure])
    assert np.abs(whole.confidence - exact).mean() < 0.005
    assert len(model.classify(Flows.of(0)).classes) == 0


def test_the_shipped_model_knows_every_class_of_generated_flows(model):
    flows = synthetic_flows(np.random.default_rng(1), 500)
    recall = Scores.of(flows.label, model.classify(flows).classes).recall
    assert len(recall) == 9
    assert min(recall.values()) > 0.9


@pytest.mark.parametrize("content", [b"", b"not a model", DEFAULT_MODEL.read_bytes()[:100_000]], ids=len)
def test_a_file_that_is_no_model_is_refused_by_name(tmp_path, content, capfd):
    (tmp_path / "bad.onnx").write_bytes(content)
    with pytest.raises(ModelError, match=r"bad\.onnx is damaged"):
        Model.load(tmp_path / "bad.onnx")
    assert capfd.readouterr() == ("", "")


def test_missing_foreign_and_oversized_files_are_refused(tmp_path):
    for source, cause in [
        (tmp_path / "absent.onnx", "cannot read"),
        (described_as({}), "not made by fl5g"),
        (described_as({"fl5g.info": json.dumps({"format": 2, "classes": 7})}), "upgrade fl5g"),
        (bytes(MAX_MODEL_BYTES + 1), "over 16 MB"),
    ]:
        with pytest.raises(ModelError, match=cause):
            Model.load(source)


def test_weights_that_are_not_the_graphs_are_refused(model):
    other = initial_weights(len(model.info.features), seed=0)
    with pytest.raises(ModelError, match="different answers"):
        Model.load(described_as(metadata(other, model.scaling, model.info)))
    other["output.bias"][0] = np.nan
    with pytest.raises(ModelError, match="finite"):
        Model.load(described_as(metadata(other, model.scaling, model.info)))


def test_a_stream_takes_only_this_releases_live_profile(model):
    for change, cause in [
        ({"profile": "paper"}, "Seq"),
        ({"features": model.info.features[::-1]}, "other features"),
    ]:
        content = described_as(metadata(model.weights, model.scaling, replace(model.info, **change)))
        Model.load(content)
        with pytest.raises(ModelError, match=cause):
            load_live(content)


def test_drift_rises_when_traffic_changes_and_falls_when_it_returns():
    rng = np.random.default_rng(0)
    drift = Drift(Baseline.of(features(synthetic_class("Benign", rng, 5000))))
    assert drift.score() is None
    scores = []
    for name in ("Benign", "SlowrateDoS", "Benign"):
        for _ in range(40):
            drift.observe(synthetic_class(name, rng, 1000))
        scores.append(drift.score())
    assert max(scores[0], scores[2]) < 0.05 < 0.3 < scores[1] <= 1


def test_without_a_baseline_there_is_no_drift_score():
    drift = Drift(None)
    drift.observe(synthetic_flows(np.random.default_rng(0), 100))
    assert drift.score() is None
