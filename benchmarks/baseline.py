"""The usual pipeline: pandas in chunks, scikit-learn's preparation, and the same MLP in ONNX Runtime."""

import time

import numpy as np
import pandas as pd
from sklearn.compose import make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

from fl5g_shared.model.model import Model, ModelInfo
from fl5g_shared.model.weights import Scaling, initial_weights
from fl5g_shared.training.export import export

WORDS = ["Proto", "State", "Cause"]
# Without bookkeeping, addresses, and the five copies of Dur.
NUMBERS = [
    *("Dur", "sTos", "dTos", "sTtl", "dTtl", "sHops", "dHops", "TotPkts", "SrcPkts", "DstPkts", "TotBytes"),
    *("SrcBytes", "DstBytes", "sMeanPktSz", "dMeanPktSz", "Load", "SrcLoad", "DstLoad", "Loss", "SrcLoss"),
    *("DstLoss", "pLoss", "SrcGap", "DstGap", "Rate", "SrcRate", "DstRate", "SrcWin", "DstWin", "TcpRtt"),
    *("SynAck", "AckDat"),
]
CHUNK_ROWS = (8_192, 32_768, 131_072)


def flows_per_second(path):
    """At the best chunk size. Imports and fitting are not timed, and no alert is written."""
    preparation = make_column_transformer(
        (make_pipeline(SimpleImputer(keep_empty_features=True), StandardScaler()), NUMBERS),
        (OneHotEncoder(handle_unknown="ignore", sparse_output=False), WORDS),
    )
    width = preparation.fit_transform(pd.read_csv(path, nrows=100_000)).shape[1]
    info = ModelInfo(profile="baseline", features=tuple(map(str, range(width))))
    model = Model.load(export(initial_weights(width, 0), Scaling((0.0,) * width, (1.0,) * width), info))

    def rate(chunk_rows):
        began, flows = time.perf_counter(), 0
        for chunk in pd.read_csv(path, usecols=NUMBERS + WORDS, chunksize=chunk_rows):
            flows += len(model.probabilities(preparation.transform(chunk).astype(np.float32)).argmax(axis=1))
        return flows / (time.perf_counter() - began)

    return max(map(rate, CHUNK_ROWS))
