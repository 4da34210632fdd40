"""The page in a real browser, with no network."""

import shutil

import numpy as np
import pytest
from commands import tf_train
from simulated import outcomes

pytestmark = pytest.mark.browser
MARKUP = '</script><img src=x onerror="window.ran=1"><script>window.ran=1</script>'


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    if not (path := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("needs Chromium")
    with sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=path, args=["--disable-background-networking"])


@pytest.fixture
def opened(browser, tmp_path):
    """`opened(table)` imports it and opens its report. Any script error or request fails the test."""
    page, faults = browser.new_page(offline=True), []
    page.on("pageerror", faults.append)
    page.on("request", lambda request: request.url.endswith("index.html") or faults.append(request.url))

    def open_report(table):
        table.to_parquet(tmp_path / "results.parquet")
        tf_train("import", f"source={tmp_path}/results.parquet", f"out={tmp_path}/run")
        page.goto((tmp_path / "run/report/index.html").as_uri())
        return page

    yield open_report
    page.close()
    assert faults == []


def test_findings_filters_search_and_a_click(opened):
    correct = np.zeros((30, 3, 2), bool)
    correct[:20, 0], correct[5:25, 2] = True, True
    table = outcomes(correct, ["base", "math", "recovery"], task=f"quiz{MARKUP}")
    table["question"] = "Halve number " + table.problem_id.astype(str) + f"x. It costs $5 or $6. {MARKUP}"
    table["response"] = np.where(table.correct, r"So $\frac{1}{\sqrt2}$, \boxed{\text{<b>x</b>}}", f"Lost. {MARKUP}")
    page = opened(table.assign(reference=r"\frac{1}{2}"))

    assert "fell from 66.7% to 0.0%: -66.7 points (95% interval" in page.locator(".findings li").first.inner_text()
    assert page.locator("#table-phases .tag").all_inner_texts() == ["degraded", "improved"]
    assert page.evaluate("[...document.images].every((image) => image.naturalWidth > 0) && document.images.length") >= 3
    page.select_option("#story", "lost")
    assert page.locator(".problem").count() == 5
    page.select_option("#story", "")
    page.fill("#search", "NUMBER 17x")
    page.locator(".problem").click()
    assert f"Halve number 17x. It costs $5 or $6. {MARKUP}" in page.locator(".question").inner_text()
    solved, lost = page.locator(".side").all()
    assert ("Step 0" in solved.inner_text(), f"Lost. {MARKUP}" in lost.inner_text()) == (True, True)
    assert solved.bounding_box()["y"] == lost.bounding_box()["y"]
    assert (solved.locator("mfrac msqrt").count(), solved.locator(".boxed").text_content()) == (1, "<b>x</b>")
    assert page.evaluate("window.ran") is None


def test_long_responses_fit_in_20_mb_and_the_page_says_what_it_left_out(opened, tmp_path):
    table = outcomes(np.random.default_rng(0).random((900, 3, 1)) < 0.5)
    table = table.assign(
        task=table.problem_id % 3, question="<'é'>" * 600, response=table.step.astype(str) + "é<" * 6000
    )
    page = opened(table)
    assert (tmp_path / "run/report/index.html").stat().st_size < 20e6
    assert "the texts of" in page.locator("#left-out").inner_text()
    assert "characters are left out" in page.locator(".side").first.inner_text()


def test_200_checkpoints_need_no_sideways_scrolling(opened):
    page = opened(outcomes(np.random.default_rng(0).random((400, 201, 1)) < 0.5))
    page.locator(".more").click()
    assert page.locator(".problem").count() == 400
    page.set_viewport_size({"width": 400, "height": 800})
    assert page.evaluate("document.documentElement.scrollWidth") <= 400
