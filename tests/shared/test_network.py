import numpy as np
import pytest

from fl5g_shared.model.features import FEATURES, features
from fl5g_shared.model.model import DEFAULT_MODEL, Model, ModelInfo, load_live
from fl5g_shared.model.weights import initial_weights, predict
from fl5g_shared.training.export import export, untrained
from fl5g_shared.training.network import fit, keras, network_with
from fl5g_shared.training.synthetic import synthetic_flows

FLOWS = synthetic_flows(np.random.default_rng(0), 200)
X, Y = features(FLOWS), FLOWS.label
START = initial_weights(len(FEATURES), seed=0)


@pytest.fixture(scope="module")
def scaling():
    return Model.load(DEFAULT_MODEL).scaling


def flat(weights):
    return np.concatenate([array.ravel() for array in weights.values()])


@pytest.mark.parametrize("source", [DEFAULT_MODEL.read_bytes, untrained])
def test_onnx_and_numpy_agree_with_keras(source):
    model = load_live(source())
    with network_with(model.weights, len(FEATURES)) as network:
        expected = np.asarray(keras.ops.softmax(network.logits(model.scaling.apply(X))))
    assert np.abs(model.probabilities(X) - expected).max() < 1e-5
    assert np.abs(predict(model.weights, model.scaling, X) - expected).max() < 1e-5


def test_a_model_file_gives_back_what_was_exported(scaling):
    info = ModelInfo("north", 7, baseline=Model.load(DEFAULT_MODEL).info.baseline)
    model = Model.load(export(START, scaling, info))
    assert (model.info, model.scaling, list(model.weights)) == (info, scaling, list(START))
    assert np.array_equal(flat(model.weights), flat(START))


def test_fit_learns_and_a_seed_decides_the_result(scaling):
    first, other, again = (fit(START, scaling, X, Y, epochs=15, seed=seed, anneal=True) for seed in (1, 2, 1))
    assert (predict(first, scaling, X).argmax(axis=1) == Y).mean() > 0.8
    assert np.array_equal(flat(first), flat(again))
    assert not np.array_equal(flat(first), flat(other))


def test_fit_takes_the_steps_that_keras_takes_on_the_proximal_loss(scaling):
    mu, targets = 0.5, np.eye(9, dtype=np.float32)[Y] * 0.91 + 0.01
    with network_with(START, len(FEATURES)) as network:
        reference = keras.models.clone_model(network.logits)
    reference.set_weights(list(START.values()))

    def loss(truth, logits):
        pairs = zip(reference.trainable_variables, START.values(), strict=True)
        distance = sum(keras.ops.sum((variable - anchor) ** 2) for variable, anchor in pairs)
        errors = keras.losses.categorical_crossentropy(truth, logits, from_logits=True)
        return keras.ops.mean(errors) + mu / 2 * distance

    reference.compile(keras.optimizers.Adam(1e-3), loss, run_eagerly=True)
    for _ in range(4):
        reference.train_on_batch(scaling.apply(X), targets)
    options = {"epochs": 4, "seed": 0, "batch_size": len(X)}
    expected = np.concatenate([array.ravel() for array in reference.get_weights()])
    assert np.abs(flat(fit(START, scaling, X, targets, proximal=mu, **options)) - expected).mean() < 1e-6
    assert np.abs(flat(fit(START, scaling, X, targets, **options)) - expected).mean() > 1e-4


def test_whitening_gets_further_in_the_same_steps(scaling):
    options = {"epochs": 10, "seed": 0, "learning_rate": 0.005, "anneal": True}
    plain, whitened = (fit(START, scaling, X, Y, whiten=whiten, **options) for whiten in (False, True))
    losses = [-np.log(predict(one, scaling, X)[np.arange(len(Y)), Y]).mean() for one in (plain, whitened)]
    assert losses[1] < losses[0] * 0.7


def test_a_shift_is_added_whole_and_only_in_its_own_descent(scaling):
    shift, options = initial_weights(len(FEATURES), seed=1), {"epochs": 2, "seed": 0, "learning_rate": 0}
    shift["output.bias"] += 1
    shifted = fit(START, scaling, X, Y, shift=shift, anneal=True, whiten=True, **options)
    assert np.allclose(flat(shifted), flat(START) + flat(shift), atol=1e-5)
    assert np.array_equal(flat(fit(START, scaling, X, Y, **options)), flat(START))


@pytest.mark.parametrize("whiten", [False, True])
@pytest.mark.parametrize("rows", [0, 1, 3])
def test_fit_copes_with_next_to_no_rows(scaling, rows, whiten):
    weights = fit(START, scaling, X[:rows], Y[:rows], epochs=2, seed=0, whiten=whiten)
    assert np.isfinite(flat(weights)).all()
    assert np.array_equal(flat(weights), flat(START)) == (rows == 0)
