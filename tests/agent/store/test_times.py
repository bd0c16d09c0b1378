import time
from datetime import datetime

import pytest

from fl5g_agent.store.times import parse_range, parse_time
from fl5g_shared.cli.display import format_time
from fl5g_shared.errors import ConfigError

NOW = datetime.fromisoformat("2027-07-10T15:00+02:00").timestamp()


@pytest.fixture(autouse=True)
def central_europe():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TZ", "CET-1CEST,M3.5.0,M10.5.0/3")
        time.tzset()
        yield
    time.tzset()


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        ("now", "2027-07-10T15:00:00+02:00"),
        ("2h ago", "2027-07-10T13:00:00+02:00"),
        ("2 Hours ago", "2027-07-10T13:00:00+02:00"),
        ("-10 minutes", "2027-07-10T14:50:00+02:00"),
        ("1 week ago", "2027-07-03T15:00:00+02:00"),
        ("90m", "2027-07-10T13:30:00+02:00"),
        ("9:05", "2027-07-10T09:05:00+02:00"),
        ("12:00 UTC", "2027-07-10T14:00:00+02:00"),
        ("Yesterday 22:15:30", "2027-07-09T22:15:30+02:00"),
        ("2027-01-31", "2027-01-31T00:00:00+01:00"),
        ("2027-01-31 14:30", "2027-01-31T14:30:00+01:00"),
        ("2027-01-31T14:30Z", "2027-01-31T15:30:00+01:00"),
        ("2027-01-31T14:30:00.123456+0000", "2027-01-31T15:30:00+01:00"),
        ("2026-10-25 02:30+01:00", "2026-10-25T02:30:00+01:00"),
        ("1700000000.5", "2023-11-14T23:13:20+01:00"),
    ],
)
def test_times_as_operators_type_them(written, meant):
    assert format_time(parse_time(written, NOW)) == meant
    assert format_time(parse_time(meant, NOW)) == meant


def test_a_day_that_ends_a_range_is_included():
    assert format_time(parse_time("2027-03-28", NOW, end=True)) == "2027-03-29T00:00:00+02:00"


@pytest.mark.parametrize(
    "written",
    [
        *("2026-10-25 02:30", "2027-03-28 02:30"),  # came twice; never came
        *("16:00", "01/02/2027", "14:30 CST", "15", "20270131", "2027-02-30", "25:00", "3 moons", "", "t"),
        *("0001-01-01", "9999-12-31", "99999999d", "1 month ago", "2pm", "3M", "3M ago"),
    ],
)
def test_ambiguous_and_impossible_times_are_refused(written):
    with pytest.raises(ConfigError):
        parse_time(written, NOW)


@pytest.mark.parametrize(
    ("first", "last", "meant"),
    [
        ("2027-01-31 09:00", "16:30", "2027-01-31T16:30:00+01:00"),
        ("yesterday 09:00", "09:30", "2027-07-09T09:30:00+02:00"),
        ("yesterday 22:00", "02:00", "2027-07-10T02:00:00+02:00"),
        ("3d ago", "09:30", "2027-07-10T09:30:00+02:00"),
        ("2027-01-31 09:00", "today 09:30", "2027-07-10T09:30:00+02:00"),
    ],
)
def test_the_day_on_which_a_range_ends(first, last, meant):
    assert format_time(parse_range(first, last, NOW)[1]) == meant
