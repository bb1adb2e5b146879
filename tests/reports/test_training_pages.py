"""The pages of `zoo ablate` and `zoo report`, in a browser."""

import json
import re
from pathlib import Path

import pytest

import zoo
from support import ARITHMETIC_CORPUS, build_tiny_model, run_cli
from support.studies import run_study
from zoo.reports.curves import RunCurves, Series
from zoo.reports.study_report import describe_finding, write_study_report

HOSTILE_NAME = "</script><b>bold</b>"


def create_row(name, loss, verdict, seed_count=3):
    difference = None if loss is None else loss - 2
    columns = {"arm": name, "loss": loss, "sd": 0.01, "difference": difference, "margin": 0.02, "verdict": verdict}
    return columns | {"values": [loss] * seed_count}


def write_sixteen_arm_report():
    rows = [create_row(HOSTILE_NAME, 2.0, "baseline"), create_row("lr=1e30", None, "diverged in 3 of 3 seeds")]
    rows += [create_row(f"n_layers={n}, feedforward.hidden_dim=1024", 2 + n / 10, "worse") for n in range(1, 15)]
    series = []
    for row in rows:
        losses = [3.0, 1e30] if row["loss"] is None else [row["loss"] + 1, row["loss"], row["loss"] + 0.01]
        history = [
            {"step": 10 * index, "seconds": index, "val_loss": loss, "sample": HOSTILE_NAME}
            for index, loss in enumerate(losses, 1)
        ]
        series.append(Series(row["arm"], [RunCurves(history, diverged=row["loss"] is None)], toml=""))
    write_study_report(rows, series, "loss", {"Model": "gpt-tiny"}, Path("report.html"))


def test_study_page_with_sixteen_arms_and_a_diverged_one(open_page):
    write_sixteen_arm_report()
    page = open_page("report.html")
    chart = page.locator(".chart").first

    assert HOSTILE_NAME in page.inner_text("h1")
    assert page.locator("b").count() == 0
    styles = chart.evaluate("chart => chart.data.map(trace => trace.line.color + trace.line.dash)")
    assert len(set(styles)) == 16
    assert chart.evaluate("chart => chart.layout.yaxis.range[1]") < 5

    name, verdict, _, best_step = page.locator("tbody tr").last.locator("th, td").all()[:4]
    assert (verdict.inner_text(), best_step.inner_text()) == ("worse", "20")
    assert name.bounding_box()["x"] >= 0
    assert verdict.bounding_box()["x"] + verdict.bounding_box()["width"] <= page.viewport_size["width"]

    page.locator("#legend button").first.click()
    chart.locator(".point").nth(1).hover(force=True)
    label = chart.locator(".hovertext").text_content()
    assert HOSTILE_NAME in label
    assert "nats per token: 2" in label


def test_curves_use_the_unit_of_the_table():
    rows = run_study({"tokenizer": ["bytes", {"type": "bpe", "size": 280}]}, seeds=1, eval_tokens=2**17)
    data = json.loads(re.search(r'type="application/json">(.*?)</script>', Path("study/report.html").read_text())[1])
    chart = data["charts"][0]
    assert chart["yLabel"] == "bits per byte"
    assert [min(line["mean"]) for line in chart["lines"]] == pytest.approx([row["bits_per_byte"] for row in rows], 1e-3)


@pytest.mark.parametrize(
    ("arms", "expected"),
    [
        ([("a", 1.9, "better"), ("b", 1.8, "better")], "b is better than the baseline, base, by 0.200 ± 0.020 nats"),
        ([("a", 2.5, "worse")], "a is worse than the baseline, base, by 0.500"),
        ([("a", 1.99, "no clear difference"), ("b", None, "diverged")], "clearly from the baseline, base; 1 of 3 arms"),
    ],
)
def test_finding_claims_only_clear_differences(arms, expected):
    rows = [create_row("base", 2.0, "baseline"), *(create_row(*arm) for arm in arms)]
    assert expected in describe_finding(rows, "loss")


def test_run_report_opens_with_the_best_loss_and_its_step(open_page):
    results = [
        zoo.train(build_tiny_model(), ARITHMETIC_CORPUS, name, steps=4, batch_size=2, lr=lr)
        for name, lr in (("slow", 1e-6), ("fast", 0.01))
    ]
    assert run_cli("report", "slow", "fast").exit_code == 0
    page = open_page("report.html")
    expected = f"fast has the lowest validation loss, {results[1].val_loss:.3f} nats per token, at step 4."
    assert page.inner_text("h1") == expected
    assert page.locator("dt").all_inner_texts() == ["Model", "Data", "Seeds", "Budget"]
    assert page.locator(".chart .main-svg").count() > 0
