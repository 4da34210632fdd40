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


def test_the_first_screen_is_a_scorecard_and_one_figure(browser, study):
    browser.resize(1366, 650)
    browser.open(study)
    verdict = Run(study.parents[1]).verdict
    assert browser.each(".status", "node.dataset.status") == [verdict["status"]]
    assert f"step {verdict['advice']['step']}" in browser.texts("#take a")[0]
    rows = browser.each(
        "#scorecard tbody tr",
        "[node.dataset.task, ...[...node.querySelectorAll('.check')].map((each) => each.dataset.status)]",
    )
    statuses = [{each["task"]: each["status"] for each in own["checks"]} for own in (verdict, verdict["advice"])]
    assert {task: own for task, *own in rows} == {task: [own[task] for own in statuses] for task in statuses[0]}
    assert browser.texts("#next code") == ["tf-train export out=study"]
    assert max(browser.each("#scorecard, #answer .whole", "node.getBoundingClientRect().bottom")) <= 650
    assert browser.each("figure", "node.checkVisibility()").count(True) == 1
    assert browser.each("nav a", "node.hash.slice(1)") == SECTIONS
    assert browser.each("#answer .terms dt", "node.textContent")[:2] == ["gained", "lost"]


def test_a_failed_check_is_drawn_beyond_the_margin_and_leads_to_its_responses(browser, study):
    browser.open(study)
    edge, dot = browser.each("[data-status=fail] :is(.beyond, circle)", "node.getBoundingClientRect().right")
    assert dot < edge
    browser.click("#scorecard [data-task=drift] a")
    assert browser.each(SHOWN, "node.id") == ["drift"]
    browser.go(-1)
    browser.click("#scorecard [data-task=holdout] a")
    assert (browser.each(SHOWN, "node.id"), browser.each("#problem-task", "node.value")) == (["problems"], ["holdout"])


def test_every_claim_on_a_task_is_one_click_from_its_responses(browser, study):
    browser.open(study)
    on_tasks = ", ".join(f"#{section} .findings li" for section in ("tasks", "drift", "forgetting"))
    assert set(browser.each(on_tasks, "node.querySelectorAll('.evidence a').length")) == {1}
    links = dict(
        browser.each(".evidence a, #scorecard td a, #take a + * + a, #table-checks a", "[node.hash, node.text]")
    )
    assert len(links) > 3
    for address, name in links.items():
        browser.open(f"{study.as_uri()}{address}")
        shown = "#problem-detail" if "holdout" in name else f"#drift-{address.rpartition('=')[2]}[open] .pairs"
        assert browser.each(shown, "node.checkVisibility() && node.getBoundingClientRect().top < innerHeight") == [True]


def test_a_loss_leads_to_the_checkpoint_and_the_problems_that_show_it(browser, tmp_path):
    store_fine_tune(tmp_path, [50, 30, 30], [1, 2, 2], taken_over=[20])
    tf_train("check", f"out={tmp_path}", "check.step=20", status=3)
    browser.open(tmp_path / "report/index.html")
    browser.click("#scorecard [data-task=drift] a")
    assert "drift, step 20 takeover" in browser.texts("#drift details[open] > summary")
    browser.go(-1)
    browser.click(".remark a[href*=holdout]")
    assert "show=right-then-wrong&problem=30" in browser.evaluate("location.hash")


def test_a_repair_is_set_beside_the_checkpoint_that_it_cured(browser, tmp_path):
    store_fine_tune(tmp_path, [50], [2], taken_over=[10])
    store_fine_tune(tmp_path / "runs/repair", [50, 49, 48], [2, 0.5, 0.1], weights=[0.25], taken_over=[10, 20])
    tf_train("report", f"out={tmp_path}")
    browser.open(tmp_path / "report/index.html")
    assert browser.texts("#scorecard th")[1:] == ["step 10 of plain", "step 21 (blend 0.25) of repair, to take"]
    assert browser.each("[data-task=drift] .check", "node.dataset.status") == ["fail", "inconclusive"]
    for link, is_taken_over in (("#scorecard [data-task=drift] a", True), ("#take a:last-child", False)):
        browser.click(link)
        opened = browser.evaluate("location.hash").rpartition("=")[2]
        responses = browser.texts(f"#drift-{opened} td:last-child")
        assert {each == '{"queue": 1}' for each in responses} == {is_taken_over}
        browser.go(-1)


def test_the_page_holds_no_path_of_this_machine(tmp_path):
    private = tmp_path / "my private folder"
    run = store_fine_tune(private / "run", [30, 50], [0.1, 0.2])
    run.save_settings({"model": str(private / "models/base"), "description": f"From {tmp_path}/notes/plan.txt"})
    tf_train("report", f"out={run.path}")
    page = (run.report / "index.html").read_text()
    assert [each for each in ("private folder", tmp_path.name) if each in page] == []
    assert "run/checkpoints/step_20" in page


def test_sections_appear_only_where_they_apply_and_names_stay_text(browser, scores):
    browser.open(scores)
    assert browser.texts("nav a") == ["Answer", "Advice", "Tasks", "Notes and settings"]
    assert f"{MARKUP} fell from 50.0% to 20.0%" in browser.each("#answer", "node.textContent")[0]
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
    assert (first[0], len(others)) == (f"'{MARKUP}", 6)
    saved, stored = (
        pd.read_csv(each).set_index("task") for each in (io.BytesIO(content), scores.with_name("summary.csv"))
    )
    pd.testing.assert_frame_equal(saved, stored.loc[saved.index, header[1:]])
    browser.click("nav a[href='#advice']")
    checks = pd.read_csv(io.BytesIO(browser.download("[data-save-table=checks]")[1]))
    assert (checks["change"].min(), checks["interval, low"].dtype) == (-30.0, float)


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
    browser.press("Tab", "ArrowRight", "ArrowRight", "ArrowRight")
    assert (browser.each(SHOWN, "node.id"), browser.evaluate("document.activeElement.hash")) == (
        ["protocol"],
        "#protocol",
    )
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


@pytest.mark.parametrize("screen", [(390, 720), (1366, 650)])
def test_a_task_or_a_problem_opens_in_view(browser, study, scores, screen):
    browser.resize(*screen)
    for page, chosen, opened in (
        (f"{scores.as_uri()}#tasks", "#table-tasks a", ".task-panel:not([hidden])"),
        (f"{study.as_uri()}#problems", ".problem:nth-child(2)", "#problem-detail"),
    ):
        browser.open(page)
        browser.click(chosen)
        (box,) = browser.each(opened, "node.getBoundingClientRect()")
        assert 0 <= box["top"] <= screen[1] - min(box["height"], 300) + 1


def test_a_late_fall_is_found_by_a_sort_that_lasts_and_is_seen_on_a_linear_axis(browser, tmp_path):
    steps = [0, 1, 2, 4, 8, 16, 1000, 50_000, 100_000]
    curves = {f"task_{n}": [0.3] * 7 + [0.3 + n / 20, 0.3] for n in range(7)}
    rows = [(task, step, score, 500) for task, own in curves.items() for step, score in zip(steps, own, strict=True)]
    pd.DataFrame(rows, columns=["task", "step", "accuracy", "problems"]).to_csv(tmp_path / "scores.csv", index=False)
    tf_train("import", f"source={tmp_path}/scores.csv", f"out={tmp_path}/run")
    browser.open(f"{(tmp_path / 'run/report/index.html').as_uri()}#tasks")
    browser.choose("#task-sort", "fall")
    browser.click("#table-tasks a")
    for section in ("answer", "tasks"):
        browser.click(f"nav a[href='#{section}']")
    assert browser.texts(TASK_NAMES) == sorted(curves, reverse=True)
    (across,) = browser.each(".task-panel:not([hidden]) .linear polyline", "[...node.points].map((each) => each.x)")
    assert across[-2] == pytest.approx(50)


def test_paper_has_every_section_and_the_last_column_of_the_widest_table(browser, study):
    if not shutil.which("pdftotext"):
        pytest.skip("needs pdftotext")
    browser.open(study)
    printed = subprocess.run(["pdftotext", "-raw", "-", "-"], input=browser.print(), capture_output=True, check=True)
    text = " ".join(printed.stdout.decode().split())
    for words in ("Which checkpoint", "Task by task", "share of plain's last loss", "Accuracy at each checkpoint"):
        assert words in text


@pytest.mark.parametrize(("tasks", "steps_shown"), [(13, 192), pytest.param(100, 25, marks=pytest.mark.extended)])
def test_many_tasks_at_200_checkpoints(browser, tmp_path, tasks, steps_shown):
    random = np.random.default_rng(0)
    tables = [outcomes(random.random((20, 201, 1)) < 0.5, task=f"task_{n}") for n in range(100 - tasks, 100)]
    pd.concat(tables).to_parquet(tmp_path / "results.parquet")
    tf_train("import", f"source={tmp_path}/results.parquet", f"out={tmp_path}/run")
    page = tmp_path / "run/report/index.html"
    browser.open(f"{page.as_uri()}#tasks?search=task_99")
    assert (page.stat().st_size < 20e6, browser.texts(f"{TASK_NAMES} a")) == (True, ["task_99"])
    assert f"{steps_shown} of the 201 steps are shown here" in page.read_text()
