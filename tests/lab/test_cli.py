import pytest

from tests.processes import run


@pytest.mark.parametrize(
    ("word", "pointer"),
    [
        ("detect", "`fl5g-agent detect`"),
        ("enroll", "`fl5g-coordinator enroll`"),
        ("status", "`fl5g-agent status` or `fl5g-coordinator status`"),
        ("replay", "`fl5g-replay`"),
        ("nonsense", "invalid choice"),
    ],
)
def test_another_programs_command_is_pointed_to(word, pointer):
    done = run("fl5g", word, "flows.csv", check=False)
    assert done.returncode == 2 and pointer in done.stderr
