"""Figures that can go into a paper."""

from itertools import combinations

import numpy as np
import pandas as pd
import pytest
from commands import tf_train
from matplotlib.text import Text
from simulated import outcomes
from stored_outcomes import store_fine_tune

from tf_train import Run
from tf_train.errors import UserError
from tf_train.results.store import OutcomeStore
from tf_train.run_folder.folder import RunFolder

LONG = "mmlu_flan_cot_fewshot-high_school_government_and_politics"


def stored(folder, tasks, steps, phases=None, samples=1):
    random, run = np.random.default_rng(0), RunFolder(folder)
    run.save_settings({})
    chances = np.linspace(0.8, 0.3, len(steps))[:, None]
    table = pd.concat(outcomes(random.random((20, len(steps), samples)) < chances, phases, task) for task in tasks)
    table = table.assign(problem_id=table.problem_id.astype(str), step=np.array(steps)[table.step], protocol="p")
    OutcomeStore(run).append(table.to_dict("records"))
    return Run(folder)


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    """The plain run has two blends. The run `slow` ends as high with the least drift."""
    out = tmp_path_factory.mktemp("figures") / "study"
    plain = {"weights": [0.25, 0.75], "taken_over": [10, 20], "wiki": [0.1, 0.2, 0.1, 0]}
    store_fine_tune(out, [30, 50, 48, 20], [1, 2, 1, 0.2], **plain)
    store_fine_tune(out / "runs/slow", [30, 50], [0.1, 0.2], wiki=[0, 0], lr=1e-5)
    return out


def faults_of(figure):
    """Labels that overlap another, or leave the figure."""
    figure.draw_without_rendering()
    every_axes = [each for axes in figure.axes for each in (axes, *axes.child_axes)]
    axes_of = [axis for axes in every_axes for axis in (axes.xaxis, axes.yaxis)]
    unseen = {id(label) for axis in axes_of for tick in axis.get_major_ticks() for label in (tick.label1, tick.label2)}
    unseen -= {id(tick.label1) for axis in axes_of for tick in axis._update_ticks()}
    labels = [
        each for each in figure.findobj(Text) if each.get_visible() and each.get_text() and id(each) not in unseen
    ]
    boxes = [(each.get_text(), each.get_window_extent()) for each in labels]
    outside = [text for text, box in boxes if not all(figure.bbox.padded(1).contains(*at) for at in box.corners())]
    return outside + [(a, b) for (a, one), (b, two) in combinations(boxes, 2) if one.padded(-0.5).overlaps(two)]


def legend(figure):
    return [each.get_text() for each in figure.legends[0].texts]


def advised(figure):
    """The points that are marked, with the name of the axis that each stands on."""
    every = [each for axes in figure.axes for each in (axes, *axes.child_axes)]
    marks = [(axes, line) for axes in every for line in axes.lines if line.get_label() == "advised checkpoint"]
    return [(axes.get_xlabel(), *line.get_xydata()[0]) for axes, line in marks]


@pytest.mark.parametrize("name", ["summary", "frontier", "accuracy", "likelihood", "drift", "runs"])
def test_no_labels_collide_in_a_study(study, name):
    assert faults_of(Run(study).figure(name)) == []


@pytest.mark.parametrize("name", ["summary", "accuracy", "forgetting", "problems", "temporal_sampling"])
def test_no_labels_collide_with_long_names_and_short_phases(tmp_path, name):
    phases = ["base", "a_first_phase_with_a_long_name", "b", *["another_long_name_for_a_phase"] * 2]
    run = stored(tmp_path, [f"{LONG}_{n}" for n in range(3)], [0, 50_000, 51_000, 90_000, 143_000], phases, 4)
    assert faults_of(figure := run.figure(name)) == []
    assert name == "forgetting" or LONG in figure.axes[0].get_title("left").replace("\n", "")


def test_twenty_runs_each_have_their_own_look_and_whole_legend_entry(tmp_path):
    names = [f"qwen2.5-7b-lr{n}e-5-sft-gsm8k-lora-rank16-seed0" for n in range(20)]
    first, *others = (stored(tmp_path / name, ["a", "b"], [0, 10]) for name in names)
    run = Run(first, compare=others, report={"target": "a"})
    for name in ("runs", "trade_off", "summary"):
        assert faults_of(figure := run.figure(name)) == []
        assert len({each for each in legend(figure) if each.startswith("qwen")}) == 20
    lines = [each for each in run.figure("runs").axes[0].lines if each.get_label().startswith("qwen")]
    assert len({(each.get_color(), each.get_marker()) for each in lines}) == 20


@pytest.mark.parametrize(
    ("steps", "scale"), [([0, 1, 2, 4, 8, 512, 13_000, 143_000], "symlog"), (range(0, 2000, 10), "linear")]
)
def test_steps_get_a_log_axis_where_they_call_for_one(tmp_path, steps, scale):
    figure = stored(tmp_path, ["t"], list(steps)).figure("accuracy")
    assert (figure.axes[0].get_xscale(), faults_of(figure)) == (scale, [])


def test_blends_stand_beside_the_steps_at_their_weights(study):
    (axes,) = Run(study).figure("accuracy").axes
    (strip,) = axes.child_axes
    assert axes.lines[0].get_xdata().tolist() == [0, 10, 20]
    assert [each.get_text() for each in strip.get_xticklabels()] == [".25", ".75"]
    assert strip.lines[0].get_ydata().tolist() == pytest.approx([48 / 60, 20 / 60])


def test_the_advised_checkpoint_is_marked_in_its_own_run_alone(study, tmp_path):
    run = Run(study)
    assert advised(run.figure("runs")) == [("training step", 20, pytest.approx(50 / 60))]
    assert advised(run.figure("summary"))[0][1:] == pytest.approx((100 * 50 / 60, 0.2))
    assert advised(run.figure("accuracy")) == []
    store_fine_tune(tmp_path, [50, 45], [2, 0.1], weights=[0.5], taken_over=[10])
    assert advised(Run(tmp_path).figure("accuracy")) == [("blend", 0, 0.75)]


def test_the_users_names_for_runs(study):
    run = Run(study, report={"names": {"plain": "Full rate", "slow": "Low rate", "fast": "Typo"}})
    assert legend(run.figure("runs"))[:2] == ["Full rate", "Low rate"]
    assert {"Full rate", "Low rate"} <= set(legend(run.figure("frontier")))
    assert any("step 20 of Low rate" in each for each in run.answer)
    assert run.table("ship").run[0] == "runs/slow"
    assert "report.names has no effect for fast. The runs' folders are study and slow." in run.notes
    with pytest.raises(UserError, match="2 runs with the name plain"):
        Run(study, report={"names": {"runs/slow": "plain"}}).figure("runs")


def test_names_are_remembered_and_a_folder_may_have_dots(tmp_path, computed):
    first, other = (stored(tmp_path / name, ["t"], [0, 10]).path for name in ("lr0.1", "lr0.01"))
    tf_train("report", f"out={first}", f"compare=[{other}]", "report.names={lr0.1:High rate,lr0.01:Low}")
    assert legend(Run(first).figure("runs"))[:2] == ["High rate", "Low"]


def test_a_choice_of_tasks(tmp_path):
    run = stored(tmp_path, list("abcdefghijklmn"), [0, 10])

    def titles(figure):
        return "".join(axes.get_title("left") for axes in figure.axes)

    assert titles(run.figure("accuracy", tasks=["c", "a"])) == "ca"
    assert titles(run.figure("accuracy", tasks=list("abcdefghijklm"))) == "abcdefghijklm"
    chosen = Run(tmp_path, report={"tasks": ["n", "x", "b"]})
    assert (titles(chosen.figure("accuracy")), len(titles(chosen.figure("accuracy_2")))) == ("nb", 12)
    assert "report.tasks has no effect for x: this run has no such task." in chosen.notes
    with pytest.raises(UserError, match="no task aa"):
        run.figure("accuracy", tasks="aa")


def test_a_pdf_embeds_its_font_as_publishers_ask_and_an_outdated_one_goes(tmp_path):
    stored(tmp_path, ["t"], [0, 10])
    (tmp_path / "report").mkdir()
    (tmp_path / "report/runs.pdf").write_text("of an earlier comparison")
    tf_train("report", f"out={tmp_path}", "report.pdf=true")
    stems = [{path.stem for path in tmp_path.glob(f"report/*.{suffix}")} for suffix in ("pdf", "png", "svg")]
    assert stems == [{"summary", "accuracy", "forgetting", "problems"}] * 3
    pdf = (tmp_path / "report/summary.pdf").read_bytes()
    assert (b"/FontFile2" in pdf, b"/Type3" in pdf) == (True, False)


def test_figures_are_drawn_again_only_once_something_that_they_show_has_changed(tmp_path):
    def is_redrawn(*keys):
        before = (tmp_path / "report/accuracy.png").stat().st_mtime_ns
        tf_train("report", f"out={tmp_path}", *keys)
        return (tmp_path / "report/accuracy.png").stat().st_mtime_ns != before

    stored(tmp_path, ["t"], [0, 10])
    tf_train("report", f"out={tmp_path}")
    page = (tmp_path / "report/index.html").read_bytes()
    assert not list(tmp_path.glob("report/*.pdf"))
    assert (is_redrawn(), (tmp_path / "report/index.html").read_bytes()) == (False, page)
    (tmp_path / "report/summary.png").unlink()
    assert is_redrawn()
    (tmp_path / "report/summary.pdf").write_text("of an earlier release")
    stored(tmp_path, ["t"], [20])
    assert is_redrawn()
    assert (tmp_path / "report/summary.pdf").read_bytes().startswith(b"%PDF")
    assert [is_redrawn("report.margin=0.5"), is_redrawn()] == [True, False]
