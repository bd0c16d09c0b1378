"""Host windows: what is kept of them, and what each label teaches."""

import ipaddress
import time

import numpy as np
import pytest

from fl5g_agent.incidents import allow
from fl5g_agent.models import ModelStore
from fl5g_agent.settings import BufferSettings, HistorySettings
from fl5g_agent.store import window_samples
from fl5g_agent.store.buffer import TrainingBuffer, summary
from fl5g_agent.store.history import HISTORY, History
from fl5g_agent.store.windows import ProgressWatch, labelled_windows
from fl5g_shared.errors import Fl5gError, FormatError
from fl5g_shared.flows.schema import BENIGN, CLASSES
from fl5g_shared.model.host import FIRST_OWN, HARMLESS, HOST_FEATURES, WINDOW, HostModel, OwnClass
from fl5g_shared.model.model import DEFAULT_MODEL, Model
from fl5g_shared.model.parameters import ModelParameters
from fl5g_shared.rules.attacks import Attack
from fl5g_shared.training.teaching import built_in
from tests.agent.store.traffic import SOURCE, VICTIM, alert, counts, flows, record, remember

HTTP_FLOOD, SYN_SCAN = CLASSES.index("HTTPFlood"), CLASSES.index("SYNScan")
RANGE = "label range --from 1h --address"
OTHER = "192.0.2.99"


def words(address):
    if not address:
        return 0, 0
    return divmod(int(ipaddress.IPv6Address(address if ":" in address else f"::ffff:{address}")), 2**64)


def windows(size, source=SOURCE, victim=VICTIM, ago=0, x=3, label=-1):
    """By default, unlike any ordinary window. An end of None has many hosts."""
    made = np.zeros(size, WINDOW)
    made["start"] = made["end"] = time.time() - ago
    made["ends"], made["x"], made["label"] = np.array([*words(source), *words(victim)], "u8"), x, label
    return window_samples.stamped(made, time.time() - ago)


def keep(state_dir, *batches, origin="sensor", now=None):
    with History(state_dir, HistorySettings()) as history:
        for batch in batches:
            history.add_windows(batch, origin, now or time.time())


def kept(state_dir):
    with HISTORY.reading(state_dir) as db:
        return window_samples.concat(some for _, some in window_samples.read(db))


def taught(state_dir, classes=()):
    codes, sizes = np.unique(labelled_windows(state_dir, classes).y, return_counts=True)
    return dict(zip(codes.tolist(), sizes.tolist(), strict=True))


def test_windows_come_back_whole_and_expire_with_the_flows(tmp_path):
    fresh = windows(3, x=np.random.default_rng(0).random((3, len(HOST_FEATURES))))
    keep(tmp_path, windows(5), now=time.time() - 8 * 86400)
    keep(tmp_path, fresh)
    assert kept(tmp_path).tobytes() == fresh.tobytes()


def test_windows_with_other_inputs_are_refused(tmp_path, monkeypatch):
    with monkeypatch.context() as other:
        other.setattr(window_samples, "HOST_FEATURES", ("renamed", *HOST_FEATURES[1:]))
        keep(tmp_path, windows(3))
    with pytest.raises(FormatError, match=f"lack {HOST_FEATURES[0]}"):
        kept(tmp_path)


@pytest.mark.parametrize("varying", [1, 3], ids=["many sources", "many victims"])
def test_a_flood_does_not_push_out_a_faint_attack(tmp_path, varying):
    rng, known = np.random.default_rng(0), built_in()
    flood = windows(60_000, OTHER, x=rng.choice(known.x[known.y == CLASSES.index("UDPFlood")][:50], 60_000))
    flood["ends"][:, varying] += np.arange(60_000, dtype="u8")
    keep(tmp_path, windows(6, x=known.x[known.y == HTTP_FLOOD][0]), *np.split(flood, 60))
    stored = kept(tmp_path)
    assert len(stored) <= 1000
    assert (stored["ends"][:, 1] == words(SOURCE)[1]).sum() == 6


@pytest.mark.parametrize(
    ("hosts", "found"),
    [
        (SOURCE, 1 + 2),
        (VICTIM, 1 + 4),
        (f"{SOURCE} --peer {VICTIM}", 1),
        (f"{SOURCE} --peer 198.51.100.0/24", 1 + 2),
        ("::/0", 8),
        ("2001:db8::100", 8),
    ],
)
def test_an_end_with_many_hosts_is_no_address(tmp_path, operator, hosts, found):
    ends = {1: (SOURCE, VICTIM), 2: (SOURCE, None), 4: (None, VICTIM), 8: ("2001:db8::100", None)}
    keep(tmp_path, *(windows(size, *each) for size, each in ends.items()), windows(16, ago=4000))
    assert operator(f"{RANGE} {hosts} --class HTTPFlood")["windows"] == found
    assert taught(tmp_path) == {HTTP_FLOOD: found}


def test_later_labels_win_a_normal_period_spares_attacks_and_withdrawing_undoes(tmp_path, operator):
    keep(tmp_path, windows(3), windows(4, OTHER))
    revisions = {summary(tmp_path).revision}
    for line, expected in [
        (f"{RANGE} {SOURCE} --class HTTPFlood", {HTTP_FLOOD: 3}),
        ("label normal --from 1h", {HTTP_FLOOD: 3, BENIGN: 4}),
        (f"{RANGE} {SOURCE} --class SYNScan", {SYN_SCAN: 3, BENIGN: 4}),
        ("label withdraw 3", {HTTP_FLOOD: 3, BENIGN: 4}),
        ("label withdraw 1", {BENIGN: 7}),
    ]:
        operator(line)
        assert taught(tmp_path) == expected
        revisions.add(summary(tmp_path).revision)
    assert len(revisions) == 6
    operator("buffer purge sensor")
    assert (len(kept(tmp_path)), taught(tmp_path)) == (0, {BENIGN: 7})


def test_labelled_input_teaches_until_it_is_overruled_or_purged(tmp_path, operator):
    replayed = window_samples.concat(
        [windows(3, label=SYN_SCAN), windows(4, OTHER, label=BENIGN), windows(5, OTHER)]
    )
    with TrainingBuffer(tmp_path, BufferSettings()) as buffer:
        buffer.add_windows(replayed, "sensor")
    keep(tmp_path, replayed)
    assert taught(tmp_path) == {SYN_SCAN: 3, BENIGN: 4}
    operator(f"{RANGE} {SOURCE} --class HTTPFlood")
    assert taught(tmp_path) == {HTTP_FLOOD: 3, BENIGN: 4}
    operator("buffer purge sensor")
    assert taught(tmp_path) == {HTTP_FLOOD: 3}


def incident(state_dir, first, last, name="abc", attack=None, **metadata):
    made, eve = alert(flows(2, StartTime=time.time() - np.array([first, last])), name, "shape", attack=attack)
    eve["alert"]["metadata"] |= metadata
    record(state_dir, (made, eve))


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("incidents confirm abc", {SYN_SCAN: 2}),
        ("incidents dismiss abc", {HARMLESS: 1 + 2 + 4}),
        (f"{RANGE} {SOURCE} --class Benign", {HARMLESS: 1 + 2 + 8, BENIGN: 4 + 16}),
    ],
)
def test_an_incident_s_windows(tmp_path, operator, line, expected):
    ages = {1: 1050, 2: 950, 4: 600, 8: 150, 16: 3000}
    keep(tmp_path, *(windows(size, ago=ago) for size, ago in ages.items()), windows(32, OTHER, ago=950))
    incident(tmp_path, 1000, 900)
    incident(tmp_path, 200, 100, "flood", Attack.SYN_FLOOD)
    operator(line)
    assert taught(tmp_path) == expected


def test_an_incident_with_many_sources_leaves_the_victim_s_other_clients_alone(tmp_path, operator):
    keep(tmp_path, windows(1, ago=50), windows(2, None, ago=50), windows(4, OTHER, ago=50))
    incident(tmp_path, 100, 10, top_sources=[SOURCE, "192.0.2.2"])
    assert operator("incidents confirm abc")["windows"] == 3


@pytest.mark.parametrize(("flags", "trained"), [((), 5), (("--all-flows",), 25)])
def test_flows_that_look_benign_are_left_to_the_host_model(tmp_path, operator, flags, trained):
    keep(tmp_path, windows(3))
    remember(tmp_path, flows(20))
    remember(tmp_path, flows(5, first=20), "SYNFlood")
    label = operator(f"{RANGE} {SOURCE} --class HTTPFlood", *flags)
    assert (label["matched"], label["benign_looking"]) == (25, 25 - trained)
    assert counts(tmp_path) == {"HTTPFlood": trained}


def test_a_label_says_what_will_be_learnt_and_later_whether_it_was(tmp_path, operator):
    known, shipped = built_in(), HostModel.shipped().parameters
    ordinary, scans = known.x[known.real][:2], known.x[known.y == SYN_SCAN]
    scan = scans[shipped.probabilities(scans)[:, SYN_SCAN].argmax()]
    keep(tmp_path, windows(2, x=ordinary), windows(3, x=scan), windows(4, OTHER, x=scan))
    said = operator(f"{RANGE} {SOURCE} --class SYNScan --dry-run", as_json=False)
    assert "will learn from 3 host windows; 2 more look just like ordinary traffic" in said
    assert taught(tmp_path) == {}
    operator(f"{RANGE} {SOURCE} --class SYNScan")
    operator(f"{RANGE} {OTHER} --class Benign")
    assert [(each["windows"], each["learnt"]) for each in operator("label list")] == [(3, True), (4, False)]
    watch = ProgressWatch(tmp_path)
    watch.check(shipped)
    assert watch.status == {"learnt": 1, "not_learnt": [2], "error": None}


def test_an_own_class_teaches_the_host_model_alone(tmp_path, operator):
    own = OwnClass("Other", "scan"), OwnClass("Stuffing", "abuse")
    keep(tmp_path, windows(3))
    remember(tmp_path, flows(20), "SYNFlood")
    with pytest.raises(Fl5gError, match="added at the coordinator"):
        operator(f"{RANGE} {SOURCE} --class stuffing")
    ModelStore(tmp_path).install(
        ModelParameters.of(Model.load(DEFAULT_MODEL)).with_host(classes=own).to_onnx()
    )
    assert operator(f"{RANGE} {SOURCE} --class stuffing")["class"] == "Stuffing"
    assert (taught(tmp_path, own), taught(tmp_path), counts(tmp_path)) == ({FIRST_OWN + 1: 3}, {}, {})
    assert operator("label list")[0]["learnt"] is False


def test_an_incident_of_an_own_class_can_be_confirmed_and_dismissed(tmp_path, operator):
    keep(tmp_path, windows(3, ago=50))
    incident(tmp_path, 100, 10, attack=Attack.ABUSE, basis=["both"], **{"class": ["Stuffing"]})
    operator("incidents confirm abc")
    assert (taught(tmp_path, [OwnClass("Stuffing", "abuse")]), counts(tmp_path)) == ({FIRST_OWN: 3}, {})
    operator("label withdraw 1")
    operator("incidents dismiss abc")
    (rule,) = allow.load_rules(tmp_path)
    assert rule.names(Attack.ABUSE.value.class_name, Attack.ABUSE.value.id)
    assert taught(tmp_path) == {HARMLESS: 3}
