"""The page's list of problems, in real browsers."""

import csv
import io
import json
import re

import numpy as np
import pandas as pd
import pytest
from commands import tf_train
from PIL import Image
from simulated import outcomes

from tf_train.analysis.grid import Grid
from tf_train.analysis.run_analysis import RunAnalysis
from tf_train.report.page.problems import STORIES

MARKUP = '</script><!--<script><img src=x onerror="window.ran=1"><script>window.ran=1</script>'
QUIZ = f"quiz & {MARKUP}"
MATH = r"""**So** $\frac{1}{\sqrt2}$ is \boxed{\text{<b>x</b>}}, with $\href{javascript:window.ran=1}{y}$.
\[ \begin{pmatrix} 1 \\ 2 \\ 3 \\ 4 \end{pmatrix} \]
\[ \left| SUM \right| = \frac{a + b + c + d + e + f + g + h + i + j + k + l + m}{2} \]
\begin{align*} y &= SUM \\ &= 0 \end{align*}""".replace("SUM", " + ".join(f"x_{{{n}}}" for n in range(40)))
# Right samples of 8, at the base model, two checkpoints and a blend.
COURSES = [[8, 8, 0, 8]] * 5 + [[8, 0, 8, 8]] * 4 + [[0, 0, 8, 0]] * 3 + [[8, 8, 8, 0], [0, 0, 0, 8], [4, 4, 3, 4]]
OPEN_ROW = ".problem[aria-selected=true]"


def imported(table, folder):
    table.to_parquet(folder / "results.parquet")
    tf_train("import", f"source={folder}/results.parquet", f"out={folder}/run", f"report.tasks={table.task.iloc[-1]}")
    return folder / "run/report/index.html"


@pytest.fixture(scope="module")
def page(tmp_path_factory):
    quiz = outcomes(np.arange(8) < np.array(COURSES)[..., None], ["base", "math", "math", "mix"], task=QUIZ)
    quiz["question"] = "=Halve number " + quiz.problem_id.astype(str) + f"x. It costs $5 or $6. {MARKUP}"
    quiz["response"] = np.where(quiz.correct, MATH, "Apples" + quiz.problem_id.astype(str) + f"! {MARKUP}")
    others = [outcomes(np.ones((450 if n == 0 else 2, 3, 1)), task=f"subject_{n:02}") for n in range(12)]
    with pytest.MonkeyPatch.context() as patch:
        # An import has no blends, and making one takes a model.
        kinds = ["base", "trained", "trained", "blend"]
        patch.setattr(Grid, "kinds", property(lambda grid: kinds[: len(grid.steps)]))
        patch.setattr(RunAnalysis, "blend_weights", {3: 0.25})
        table = pd.concat([quiz.assign(reference=r"\frac{1}{2}"), *others])
        return imported(table, tmp_path_factory.mktemp("page")).as_uri()


def state(browser):
    controls = browser.each("#problem-task, #problem-show, #problem-search", "node.value")
    return *controls, len(browser.texts(".problem")), *browser.texts(f"{OPEN_ROW} strong")


def test_math_is_drawn_and_fits_and_model_text_stays_text(browser, page):
    browser.open(page)
    browser.click('nav a[href="#problems"]')
    assert f"It costs $5 or $6. {MARKUP}" in browser.texts(".question")[0]
    assert MARKUP in browser.texts(".side")[1]
    assert (browser.texts(".side .boxed"), browser.texts(".side strong")) == (["<b>x</b>"], ["So"])
    assert browser.texts("#problem-detail :is(a, b, img, script, [href])") == []
    assert browser.evaluate("window.ran") is None

    browser.wait_for("[...document.fonts].some((font) => font.status === 'loaded')")
    bracket, matrix, _ = browser.each("mrow:has(> mtable) > *", "node.getBoundingClientRect().height")
    assert bracket > 0.9 * matrix
    for width in (1280, 390):
        browser.resize(width)
        assert set(browser.each("html, div.text, #problem-list", "node.scrollWidth - node.clientWidth")) == {0}

    browser.click("#problem-raw")
    browser.reload()
    assert MATH in browser.texts(".side .text")


@pytest.mark.parametrize(
    ("story", "shown"),
    [
        ("right-then-wrong", ["Step 1 right", "Step 2 wrong"]),
        ("returned", ["Step 0 right", "Step 1 wrong", "Step 2 right"]),
        ("wrong-then-right", ["Step 0 wrong", "Step 2 right"]),
    ],
)
def test_a_problem_shows_the_responses_that_its_label_names(browser, page, story, shown):
    browser.open(f"{page}#problems?show={story}")
    assert browser.texts(".side h4") == shown


def test_the_evidence_of_a_loss_is_drawn_to_its_end_and_leads_to_its_problem(browser, tmp_path):
    table = outcomes(np.arange(2)[:, None] + np.zeros((3000, 1, 1)) < 1, task="math")
    working = "We go on. " * 400 + r"\begin{align*} y &= x^2 \\ &= 4 \end{align*}" + "\n```python\nprint(4)\n```\n"
    table["response"] = working + np.where(table.correct, r"\boxed{4}", r"\boxed{5}")
    page = imported(table.assign(question=r"What is $\sqrt{16}$?", reference="4"), tmp_path)
    browser.resize(390, 720)
    browser.open(f"{page.as_uri()}#why")
    assert browser.texts("#why tbody tr:first-child .boxed") == ["4", "5"]
    assert len(browser.texts("#why tbody tr:first-child :is(.aligned, pre, msqrt)")) == 5
    assert browser.evaluate("document.documentElement.scrollWidth") <= 390
    (link,) = browser.texts("#why tbody tr:first-child a")
    browser.click("#why .pairs a")
    assert browser.texts(".question h3")[0].split()[1] == link.split()[-1]
    assert 0 <= browser.each("#problem-detail", "node.getBoundingClientRect().top")[0] < 400
    assert browser.texts(".problem:first-child .words msqrt") == ["16"]


def test_the_address_keeps_the_view(browser, page):
    browser.open(f"{page}#problems")
    states = [state(browser)]
    for act in (
        lambda: browser.choose("#problem-show", "returned"),
        lambda: browser.click(".problem:last-child"),
        lambda: browser.fill("#problem-search", "APPLES6!"),
        lambda: browser.fill("#problem-task-search", "ct_07"),
    ):
        act()
        states.append(state(browser))
    assert states == [
        (QUIZ, "", "", 15, "0"),
        (QUIZ, "returned", "", 4, "5"),
        (QUIZ, "returned", "", 4, "8"),
        (QUIZ, "returned", "APPLES6!", 1, "6"),
        ("subject_07", "returned", "APPLES6!", 0),
    ]
    for earlier in reversed(states[:-1]):
        browser.go(-1)
        assert state(browser) == earlier
    browser.go(1)
    browser.go(1)
    browser.reload()
    assert state(browser) == states[2]

    browser.open(f"{page}#problems?task=subject_00&problem=440")
    assert browser.texts(".question h3") == ["Problem 440 always right"]
    browser.open(f"{page}#problems?task=gone&show=constructor")
    assert state(browser) == states[0]
    assert "no task gone" in browser.texts("#problem-count")[0]


def test_counts_add_up_and_a_blend_is_no_step_and_the_list_is_saved(browser, page):
    browser.open(f"{page}#problems?show=forgotten")
    counts = [f"{name} ({count})" for (name, _), count in zip(STORIES.values(), [5, 4, 3, 1, 1, 1], strict=True)]
    assert browser.each("#problem-show option", "node.text") == ["all (15)", *counts, "forgotten (5)"]
    assert browser.texts("#problem-axis .tick") == ["0", "1", "2", "0.25"]
    assert browser.texts("#problem-axis .phase") == ["base", "math", "blend weight"]

    _, content = browser.download("#problem-save")
    rows = list(csv.DictReader(io.StringIO(content.decode("utf-8-sig"))))
    assert [row["problem"] for row in rows] == list("01234")
    assert rows[0]["question"] == f"'=Halve number 0x. It costs $5 or $6. {MARKUP}"
    assert (rows[0]["% right at step 2"], rows[0]["earlier response"]) == ("0", MATH)


def test_the_list_is_one_tab_stop_and_its_open_row_is_never_covered(browser, page):
    browser.resize(390, 500)
    browser.open(f"{page}#problems?task=subject_00")
    browser.click("#problem-search")
    browser.press("Tab", "Tab")
    on_top = "((box) => document.elementFromPoint(box.x + 30, box.y + 2))(node.getBoundingClientRect())"
    for keys, problem in ((["ArrowDown"] * 2, "2"), (["End"], "449"), (["PageUp", "ArrowUp"], "438"), (["Home"], "0")):
        browser.press(*keys)
        assert browser.evaluate("location.hash").endswith(f"problem={problem}")
        assert browser.each(OPEN_ROW, f"node.contains({on_top})") == [True]
        browser.evaluate("scrollBy(0, 250)")
    browser.press("Tab")
    assert browser.evaluate("document.activeElement.parentNode.id") == "problem-terms"


def test_the_map_shows_without_backgrounds_as_on_paper(browser, page):
    browser.open(f"{page}#problems")
    browser.each("#problems *", "node.style.background = 'none'")
    box = browser.each(".problem svg", "node.getBoundingClientRect()")[0]
    picture = Image.open(io.BytesIO(browser.screenshot())).convert("L")
    shades = [picture.getpixel((box["x"] + box["width"] * (n + 0.5) / 4, box["y"] + 5)) for n in range(4)]
    assert [shade < 128 for shade in shades] == [True, True, False, True]


def test_long_responses_fit_and_the_page_says_what_it_left_out(tmp_path):
    table = outcomes(np.random.default_rng(0).random((1200, 3, 1)) < 0.5)
    response = table.index.astype(str) + r" é< $\frac{x}{2}$" * 600
    table = table.assign(task=table.problem_id % 3, question="<'é'>" * 600, response=response, answer=table.step)
    html = imported(table, tmp_path).read_text()
    data, drawings = re.findall('id="problem-(?:data|drawings)">(.*?)</script>', html)
    assert 10e6 < len(f"{data}{drawings}".encode()) < 12.3e6
    assert "the texts of" in html
    assert "which are shown as written" in html
    problems = [problem for task in json.loads(data) for problem in task["problems"]]
    drawn = [problem for problem in problems if "response_drawing" in problem["shown"][0]]
    assert {problem["story"] for problem in drawn} == {"right-then-wrong"}
    assert "characters are left out" in json.loads(drawings)[0]
