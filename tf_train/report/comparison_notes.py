"""What to keep in mind when runs are set side by side."""

from collections.abc import Iterator

from tf_train.analysis.comparison import Comparison
from tf_train.config.keys import flatten
from tf_train.report.wording import Hint
from tf_train.terminal import listed


def comparison_notes(comparison: Comparison) -> Iterator[str]:
    (_, main), *others = comparison.runs.items()
    if others:
        own = next(iter(comparison.names.values()))
        yield Hint(
            f"the findings on tasks are about {own} alone. For another run's, give its folder to `tf-train report`."
        )
    if unknown := [folder for folder in flatten(main.settings.names) if not comparison.runs_in(folder)]:
        folders = [each.run.path.name for each in comparison.runs.values()]
        yield f"report.names has no effect for {listed(unknown)}. The runs' folders are {listed(folders, 12)}."
    yield from _pairing(comparison)
    for task, name, how in comparison.protocol_differences():
        how = f" in {how}" if how else ""
        yield f"{task}: the protocol of {name} differs from this run's{how}, so they compare only roughly."
    ours = {grid.task: list(grid.problems) for grid in main.grids if not grid.group}
    for name, other in others:
        for grid in (grid for grid in other.grids if grid.task in ours and list(grid.problems) != ours[grid.task]):
            yield f"{grid.task}: {name} is scored on other problems than this run, which also moves its accuracy."
        if other.state.judge.model != main.state.judge.model:
            yield f"{name} does not have the same judge as this run."
        if not set(other.all_tasks) & set(main.all_tasks):
            yield f"{name} shares no task with this run."
        elif other.continual and main.continual and other.main_tasks != main.main_tasks:
            yield f"{name} has other tasks than this run, so their averages over tasks do not compare."
    left_out = [label for name, label in comparison.names.items() if name not in comparison.with_shared_tasks[0]]
    if left_out and others and len(main.main_tasks) > 1 and 0 in main.steps:
        yield Hint(
            f"the figure of gain against retention leaves out {listed(left_out)}: it needs the target and one more "
            "shared task at step 0."
        )


def _pairing(comparison: Comparison) -> Iterator[str]:
    advice, names = comparison.advice, comparison.names
    if not (advice and (pairing := advice.pairing)):
        return
    left_out = comparison.other_bases | pairing.left_out
    for why in dict.fromkeys(left_out.values()):
        runs = listed([names[key] for key, own in left_out.items() if own == why], 8)
        yield f"the advice and the frontier leave out {runs}: {why}. Its own report has its advice."
    for task, key in pairing.unpaired_tasks.items():
        yield (
            f"the loss on {task} is not compared between runs, because {names[key]} is not scored on the same "
            "problems under the same protocol."
        )
    if (shared := next(iter(pairing.runs.values())).target.count) < advice.target.count:
        yield f"runs are compared on the {shared:,} problems of {advice.target.task} that all of them have."
    if not comparison.remedies or comparison.is_repair:
        return
    table = comparison.remedies.equal_gain
    if len(table) and len(early := table.loc[table["seeds_at_first_step"] > 0, "recipe"].unique()):
        yield (
            f"{listed(list(early), 8)}: the first checkpoint already has the gain at which recipes are compared, "
            "so the loss there is read on a line from the base. A lower train.save_every would measure it."
        )
    for key, run in pairing.runs.items():
        state, reached = comparison.runs[key].state, max(set(run.steps) - run.run.blend_steps)
        planned = max((phase.end for phase in state.training.trained if phase.method != "blend"), default=0)
        if reached < planned and not state.guard:
            yield f"{names[key]} is scored up to step {reached} of {planned}, and is compared as far as that."
