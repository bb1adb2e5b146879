import csv
from pathlib import Path

from zoo.reports.tables import write_tables


def test_arm_names_stay_text_in_every_format():
    write_tables([{"arm": "=1+1", "loss": 1.0}, {"arm": "<script>_5%", "loss": 2.0}], Path())
    assert next(csv.DictReader(Path("results.csv").read_text().splitlines()))["arm"] == "'=1+1"
    assert r"\textless{}script\textgreater{}\_5\%" in Path("results.tex").read_text()
    assert r"\<script\>" in Path("results.md").read_text()
