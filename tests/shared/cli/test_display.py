import pytest

from fl5g_shared.cli.display import Section, show


@pytest.mark.parametrize(
    "name", ["id", "port", "pid", "argus_pid", "model version", "model", "round", "label"]
)
def test_only_amounts_get_thousands_separators(capsys, name):
    show(
        [
            Section("Columns", [(5201, 1234)], (name, "rounds")),
            Section("Pairs", [(name, 5201), ("labels", 1234)]),
            Section("Within", [("health", {name: [5201], "flows": 1234})]),
        ]
    )
    printed = capsys.readouterr().out
    assert (printed.count("5201"), printed.count("1,234")) == (3, 3)
