"""`python -m tests.detection_tables` writes the tables of counters and rules in docs/detection.md."""

import re
from pathlib import Path

from fl5g_agent.detection.rules import RuleSet
from fl5g_agent.incidents.settings import IncidentSettings
from fl5g_shared.rules.counters import QUANTITIES

PAGE = Path(__file__).parents[1] / "docs/detection.md"


def table(columns, rows):
    head, *body = (f"| {' | '.join(row)} |\n" for row in (columns, *rows))
    return "".join([head, "|---" * len(columns) + "|\n", *body])


def current():
    counters = [(f"`{name}`", each.sentence) for name, each in QUANTITIES.items()]
    rules = [
        (f"`{each.name}`", each.kind + ", firm" * each.firm, each.about, f"`{' '.join(each.when.split())}`")
        for each in RuleSet(IncidentSettings()).rules
    ]
    tables = {
        "counters": table(("Name", "Counts"), counters),
        "rules": table(("Rule", "Kind", "Finds", "When"), rules),
    }
    marked = r"(<!-- generated: (\w+) -->\n).*?(?=<!-- end -->)"
    return re.sub(
        marked, lambda found: f"{found[1]}\n{tables[found[2]]}\n", PAGE.read_text(), flags=re.DOTALL
    )


if __name__ == "__main__":
    PAGE.write_text(current())
