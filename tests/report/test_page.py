"""The page's answer, sections, list of tasks and saving, in real browsers."""

import csv
import io
import shutil
import subprocess

import numpy as np
import pandas as pd
import pytest
from commands import tf_train
from PIL import Image
from simulated import outcomes
from stored_outcomes import store_fine_tune

from tf_train import Run

MARKUP = '=</script><img src=x onerror="window.ran=1">'
SECTIONS = ["answer", "advice", "tasks", "why", "drift", "forgetting", "problems", "runs", "protocol"]
SHOWN = "main > section.current"
TASK_NAMES = "#table-tasks tbody tr:not([hidden]) td:first-child"


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    out = tmp_path_factory.mktemp("page") / "study"
    store_fine_tune(out, [30, 50, 45], [1, 2, 0.5], weights=[0.5], taken_over=[10, 20])
    store_fine_tune(out / "runs/slow", [30, 50], [0.1, 0.2], lr=1e-5)
    tf_train("report", f"out={out}")
    return out / "report/index.html"


@pytest.fixture(scope="module")
def scores(tmp_path_factory):
    """Whole scores of seven tasks. The first falls most, and the last rises most."""
    folder, names = tmp_path_factory.mktemp("scores"), [MARKUP, *(f"task_{letter}" for letter in "fedcba")]
    rows = [(name, step, 0.5 + step * (n - 3) / 100, 500) for n, name in enumerate(names) for step in (0, 5, 10)]
    pd.DataFrame(rows, columns=["task", "step", "accuracy", "problems"]).to_parquet(folder / "scores.parquet")
    tf_train("import", f"source={folder}/scores.parquet", f"out={folder}/run")
    return folder / "run/report/index.html"


def test_the_first_screen_holds_the_whole_answer_and_one_figure(browser, study):
    browser.resize(1280, 800)
    browser.open(study)
    said = [sentence.partition(". ")[2].replace("`", "") for sentence in Run(study.parents[1]).answer[1:]]
    assert browser.texts("#answer .findings li > :last-child") == said
    assert max(browser.each("#answer .findings, #answer .whole", "node.getBoundingClientRect().bottom")) <= 800
    assert browser.each("figure", "node.checkVisibility()").count(True) == 1
    assert browser.each("nav a", "node.hash.slice(1)") == SECTIONS
    assert browser.each("#answer .terms dt", "node.textContent")[:2] == ["gained", "lost"]


def test_sections_appear_only_where_they_apply_and_names_stay_text(browser, scores):
    browser.open(scores)
    assert browser.texts("nav a") == ["Answer", "Advice", "Tasks", "Notes and settings"]
    assert f"{MARKUP} fell from 50.0% to 20.0%" in browser.texts("#answer")[0]
    assert browser.evaluate("window.ran") is None


def test_tasks_are_searched_and_sorted_and_the_address_keeps_it(browser, scores):
    browser.open(scores)
    browser.click("nav a[href='#tasks']")
    browser.fill("#task-search", "TASK_ lost")
    browser.choose("#task-sort", "name")
    browser.click("#table-tasks tr:not([hidden]) a")
    for _ in range(2):
        assert browser.texts(TASK_NAMES) == ["task_e", "task_f"]
        assert browser.each(".task-panel:not([hidden])", "node.dataset.task") == ["task_e"]
        assert browser.each("#tasks input, #tasks select", "node.value") == ["TASK_ lost", "name"]
        browser.reload()
    browser.go(-2)
    assert (browser.texts(TASK_NAMES), browser.each("#task-sort", "node.value")) == (["task_f", "task_e"], [""])
    browser.go(-1)
    assert browser.each(SHOWN, "node.id") == ["answer"]


def test_figures_and_tables_are_saved_from_the_page(browser, scores):
    browser.open(scores)
    assert browser.download("#answer [data-format=svg]") == (
        "summary.svg",
        (scores.parent / "summary.svg").read_bytes(),
    )
    name, content = browser.download("#answer [data-format=png]")
    saved, stored = Image.open(io.BytesIO(content)), Image.open(scores.parent / "summary.png")
    assert (name, saved.width / stored.width) == ("summary.png", pytest.approx(1.5, abs=0.01))
    assert np.mean(saved.convert("L")) == pytest.approx(np.mean(stored.convert("L")), abs=3)
    browser.click("nav a[href='#tasks']")
    _, content = browser.download("[data-save-table=tasks]")
    header, first, *others = csv.reader(io.StringIO(content.decode("utf-8-sig")))
    assert header == ["task", "verdict", "metric", "first", "last", "change", "95% interval"]
    assert (first[:5], len(others)) == ([f"'{MARKUP}", "lost", "accuracy", "50.0%", "20.0%"], 6)


def test_a_phone_needs_no_sideways_scrolling_and_can_read_the_figures(browser, study):
    browser.resize(390)
    for section in SECTIONS:
        browser.open(f"{study.as_uri()}#{section}")
        assert browser.evaluate("document.documentElement.scrollWidth") <= 390
        scales = browser.each(f"{SHOWN} .parts svg", "node.getBoundingClientRect().width / node.viewBox.baseVal.width")
        assert [scale for scale in scales if 10 * scale < 9] == [], "10-point text has under 9 pixels"
        assert bool(scales) == (section not in ("why", "problems", "protocol"))


def test_a_dark_screen_is_dark_also_behind_the_figure(dark_browser, study):
    dark_browser.open(study)
    assert (np.array(Image.open(io.BytesIO(dark_browser.screenshot())).convert("L")) < 60).mean() > 0.85


def test_the_keyboard_reaches_any_section_in_few_stops(browser, scores):
    browser.open(scores)
    browser.press("Tab", "ArrowRight")
    assert browser.each(SHOWN, "node.id") == ["advice"]
    browser.click('nav a[href="#tasks"]')
    stops = []
    while "A" not in stops and len(stops) < 8:
        browser.press("Tab")
        stops.append(browser.evaluate("document.activeElement.tagName"))
    browser.press("ArrowDown", "End")
    assert len(stops) <= 5
    assert browser.each(".task-panel:not([hidden])", "node.dataset.task") == browser.texts(TASK_NAMES)[-1:]
    header = browser.each("nav", "node.getBoundingClientRect().bottom")[0]
    assert browser.evaluate("document.activeElement.getBoundingClientRect().top") >= header


def test_paper_has_every_section_and_the_last_column_of_the_widest_table(browser, study):
    if not shutil.which("pdftotext"):
        pytest.skip("needs pdftotext")
    browser.open(study)
    printed = subprocess.run(["pdftotext", "-raw", "-", "-"], input=browser.print(), capture_output=True, check=True)
    text = " ".join(printed.stdout.decode().split())
    for words in ("Which checkpoint", "Task by task", "share of plain's last loss", "Accuracy at each checkpoint"):
        assert words in text


@pytest.mark.extended
def test_100_tasks_at_200_checkpoints(browser, tmp_path):
    random = np.random.default_rng(0)
    tables = [outcomes(random.random((20, 201, 1)) < 0.5, task=f"task_{n}") for n in range(100)]
    pd.concat(tables).to_parquet(tmp_path / "results.parquet")
    tf_train("import", f"source={tmp_path}/results.parquet", f"out={tmp_path}/run")
    page = tmp_path / "run/report/index.html"
    browser.open(f"{page.as_uri()}#tasks?search=task_99")
    assert (page.stat().st_size < 20e6, browser.texts(f"{TASK_NAMES} a")) == (True, ["task_99"])
    assert "25 of the 201 steps are shown here" in page.read_text()
