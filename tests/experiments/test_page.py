import shutil

import numpy as np
import pytest
from synthetic_runs import write_run

from trimtab.experiments import report
from trimtab.experiments.charts import chart_data
from trimtab.experiments.comparison import compare
from trimtab.experiments.runs import load_runs
from trimtab.experiments.trials import Outcome, Trial

OFFLINE = "gpu quic background-networking component-update sync"
NAME = "<script>alert(1)<b>&amp; %{y}"
MARKUP = "</script><img src=x onerror=alert(1)>"


@pytest.fixture(scope="module")
def browser():
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    if not chromium:
        pytest.skip("there is no chromium on PATH")
    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
        flags = ["--no-first-run", *(f"--disable-{part}" for part in OFFLINE.split())]
        yield playwright.chromium.launch(executable_path=chromium, args=flags)


@pytest.fixture
def open_report(browser, tmp_path):
    """Opens the report on `tmp_path`. Any console message, dialog or request fails the test."""
    page, trouble, path = browser.new_page(), [], tmp_path / "report.html"
    page.set_default_timeout(120_000)
    for event in ("console", "pageerror", "dialog"):
        page.on(event, lambda happening: trouble.append(happening))
    page.on("request", lambda request: request.url == path.as_uri() or trouble.append(request.url))

    def open_report():
        report(tmp_path, out=path, quiet=True)
        page.goto(path.as_uri())
        return page

    yield open_report
    page.close()
    assert trouble == []


def test_charts_are_drawn_and_names_stay_text(tmp_path, open_report):
    for seed in range(3):
        write_run(tmp_path / f"ppo-{seed}", seed=seed)
    write_run(tmp_path / NAME, final=100, columns={f"env/{MARKUP}": 1}, note=MARKUP)
    page = open_report()

    for chart in page.locator("[data-curve]").all():
        assert chart.locator("path.js-line").count() >= 1
    for axis in ("steps", "seconds"):
        chart = page.locator(f"[data-curve='{axis}:episode/return']")
        assert (chart.locator("path.js-line").count(), chart.locator("path.js-fill").count()) == (2, 1)
    assert {
        "Entropy",
        "KL divergence per update",
        "Explained variance",
        "Gradient norm",
        "Loss: value",
    } < set(page.locator("figcaption").all_inner_texts())
    assert page.locator(".comparison tbody th").all_inner_texts() == ["ppo", NAME]
    assert set(page.locator("[data-time] .ytick").all_text_contents()) == {"ppo", NAME}
    assert MARKUP in page.locator(".differences").inner_text()
    assert f"env/{MARKUP}" in page.locator("figcaption").all_inner_texts()

    page.get_by_label("ppo").uncheck()
    assert page.locator("[data-curve='steps:train/entropy'] path.js-line").count() == 1


def test_a_search_shows_score_against_each_parameter(tmp_path, open_report):
    for number in range(4):
        Trial(
            name=f"trial-{number}",
            role="search",
            config={"env": "Made-up-v0"},
            parameters={"learning_rate": 10.0**-number, "hidden": [8] * (1 + number % 2)},
            outcomes={0: Outcome(scores=[number], error=MARKUP if number == 3 else None)},
        ).save(tmp_path / f"trial-{number}")
    page = open_report()
    for name in ("learning_rate", "hidden"):
        assert page.locator(f"[data-parameter={name}] path.point").count() == 3
    assert sorted(page.locator("[data-parameter=hidden] .xtick").all_text_contents()) == ["[8, 8]", "[8]"]
    assert MARKUP in page.locator(".findings").inner_text()


def test_a_curve_is_the_mean_of_the_seeds_that_got_that_far(tmp_path):
    write_run(tmp_path / "a", seed=0, rows=4, columns={"episode/return": [0, 10, np.nan, 30]})
    write_run(tmp_path / "b", seed=1, rows=2, columns={"episode/return": [2, 14]}, config={"steps": 400})
    (comparison,) = compare(load_runs([tmp_path]))
    curve = chart_data(comparison, points=100)["settings"][0]["curves"]["steps:episode/return"]
    assert curve == {"x0": 100, "dx": 150, "y": [1, 15, 30]}


def test_100_runs_of_10_000_rows_stay_under_20_mb(tmp_path):
    """The largest page is for runs that all differ. They share one metrics file, which is slow to make."""
    rows = write_run(tmp_path / "rows", rows=10_000) / "metrics.jsonl"
    for run in range(100):
        metrics = write_run(tmp_path / f"runs/{run}", rows=0, config={"steps": 10**6}, gamma=run) / rows.name
        metrics.unlink()
        metrics.hardlink_to(rows)
    assert len(report(tmp_path / "runs", out=tmp_path / "report.html", quiet=True)) == 100
    assert (tmp_path / "report.html").stat().st_size < 20e6
