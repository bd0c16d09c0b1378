"""`fl5g.train`, `fl5g.evaluate` and `fl5g.compare`"""

import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

from fl5g._inputs import Data, File, Model, Table, inputs_of, model_of, path_of, ports_of
from fl5g._logs import collected_warnings
from fl5g._worker import in_worker
from fl5g_lab.tasks import compare as comparing
from fl5g_lab.tasks import evaluate as evaluating
from fl5g_lab.tasks import train as training
from fl5g_shared.flows.memory import Input


def train(
    data: Data,
    *,
    ordinary: Data = (),
    profile: Literal["live", "paper"] = "live",
    seed: int = 0,
    per_class: int | None = None,
    label_map: File | None = None,
    gtpu_ports: Sequence[int] = (),
) -> Model:
    """Train a model on labelled flows, as `fl5g train` does. Needs the `train` extra.

    Args:
        ordinary: flows or captures without labels, all to be taken as Benign.
        profile: "live" is for detection; "paper" is the publication's preparation, for study only.
        seed: the same seed gives the same model.
        per_class: rows drawn from each class, 30,000 by default; fewer is quicker.
        label_map: a TOML file that gives other data sets' labels a class.
        gtpu_ports: UDP ports that carry GTP-U in captures, besides 2152.
    """
    content = in_worker(
        training.train,
        inputs_of(data),
        ordinary=inputs_of(ordinary, "ordinary", optional=True),
        profile=profile,
        seed=seed,
        per_class=per_class,
        label_map=path_of(label_map),
        gtpu_ports=ports_of(gtpu_ports),
    )
    return Model(content)


def evaluate(
    data: Data = (),
    *,
    model: Model | File | None = None,
    ordinary: Data = (),
    manifest: File | None = None,
    as_released: bool = False,
    label_map: File | None = None,
    gtpu_ports: Sequence[int] = (),
) -> dict[str, Any]:
    """Score a model on labelled flows. Gives what `fl5g evaluate --json` prints: `accuracy`, `recall`...

    Args:
        model: one from `train`, or an .onnx file; by default the shipped one.
        ordinary: flows or captures without labels, all to be taken as Benign.
        manifest: score incidents instead, on the captures that this CSV file lists.
        as_released: leave 5G-NIDD's mislabelled flood as Benign.
        label_map: a TOML file that gives other data sets' labels a class.
        gtpu_ports: UDP ports that carry GTP-U in captures, besides 2152.
    """
    with collected_warnings():
        return evaluating.evaluate(
            inputs_of(data, optional=True),
            model=model_of(model),
            manifest=path_of(manifest),
            ordinary=inputs_of(ordinary, "ordinary", optional=True),
            as_released=as_released,
            label_map=path_of(label_map),
            gtpu_ports=ports_of(gtpu_ports),
        )


def compare(
    data: Data,
    *,
    out: File | None = None,
    strategies: Sequence[object] | object = (),
    profile: Literal["live", "paper"] = "live",
    one_profile: bool = False,
    as_published: bool = False,
    test: File | Table | None = None,
    rounds: int | None = None,
    seeds: int = 1,
    seed: int = 0,
    baselines: bool = True,
    stations: int | None = None,
    skew: float | None = None,
    steps: int | None = None,
    config: File | None = None,
    label_map: File | None = None,
) -> dict[str, Any]:
    """Compare aggregation strategies, with an input for each station. Needs the `train` extra.

    Gives what `fl5g compare` writes to results.json. The options not described here are its flags.

    Args:
        out: a folder for results.json, the report and the trials; without it nothing is kept.
        strategies: names such as "fedavg", and Flower strategies as "module:Class", a class or an instance.
            By default the paper's five.
        baselines: also train alone, in one place, and boosted trees.
    """
    return in_worker(
        _study,
        inputs_of(data, "station"),
        path_of(out),
        strategies=strategies if isinstance(strategies, list | tuple) else [strategies],
        profile=profile,
        one_profile=one_profile,
        as_published=as_published,
        test=None if test is None else inputs_of([test], "test")[0],
        rounds=rounds,
        seeds=seeds,
        seed=seed,
        baselines=baselines,
        stations=stations,
        skew=skew,
        steps=steps,
        config=path_of(config),
        label_map=path_of(label_map),
    )


def _study(inputs: Sequence[Input], out: Path | None, **options: Any) -> dict[str, Any]:
    design = comparing.design(inputs, **options)
    with tempfile.TemporaryDirectory() as scratch:
        return comparing.compare(design, out or Path(scratch), report=out is not None)
