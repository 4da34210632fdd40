import json
from collections import Counter
from dataclasses import asdict

import pytest
from commands import tf_train
from tiny import make_run, sums, write_rows

from tf_train import TemporalSampler, load_outcomes, temporal_sampling
from tf_train.checkpoints.checkpoint import step_folder, write_manifest
from tf_train.engines.hf import swapping
from tf_train.errors import UserError
from tf_train.sampling.answers import Response, select


@pytest.fixture(scope="module")
def run(model, tmp_path_factory):
    run = make_run(tmp_path_factory.mktemp("run"), model, steps=(2, 4, 10, 11))
    write_manifest(step_folder(run, 11), {"step": 11, "phase": "mix", "kind": "blend", "base": asdict(run.state.base)})
    return run


@pytest.mark.parametrize(
    ("settings", "split"),
    [
        ({"k": 5, "t": 3}, [10, 4, 2, 10, 4]),
        ({"k": 2, "t": 3}, [10, 4]),
        ({"k": 3, "t": 1}, [10, 10, 10]),
        ({"k": 4, "include_base": True}, [10, 4, 2, 0]),
        ({"k": 3, "steps": [2, 11]}, [11, 2, 11]),
    ],
)
def test_the_budget_is_split_round_robin_newest_first(run, settings, split):
    with TemporalSampler(run.path, max_tokens=3, **settings) as sampler:
        for answer in sampler.sample(["1+1=", [{"role": "user", "content": "2+2="}]]):
            assert [each.step for each in answer.responses] == split


def test_it_draws_the_samples_that_a_sweep_does_over_one_base(run, tmp_path, computed, monkeypatch):
    task = write_rows(tmp_path / "sums.jsonl", sums([(1, 1)]))
    tf_train(
        "eval",
        f"checkpoints={run.path}",
        f"out={tmp_path}/out",
        f"tasks=[{task}]",
        "eval.samples=2",
        "eval.max_tokens=6",
    )
    outcomes, loads = load_outcomes(tmp_path / "out"), []
    monkeypatch.setattr(swapping, "load_model", lambda *a, load=swapping.load_model: loads.append(a) or load(*a))
    (answer,) = TemporalSampler(run.path, k=5, t=3, max_tokens=6, select="reward").sample("1+1=")
    stored = outcomes.set_index(["step", "sample"])
    assert [each.text for each in answer.responses] == [stored.response[r.step, r.sample] for r in answer.responses]
    assert answer.chosen.reward == pytest.approx(
        max(stored.mean_log_prob[r.step, r.sample] for r in answer.responses), abs=1e-5
    )
    assert temporal_sampling(outcomes).query("t == 3").steps.iloc[0] == "10 4 2"
    assert len(loads) == 1


def test_tied_answers_win_equally_often_and_blanks_do_not_vote():
    votes = ["1", None, "2", None, None, "2", "1", "3"]
    responses = [Response(1, "c", n, "", vote, vote, None, False) for n, vote in enumerate(votes)]
    winners = Counter(select("p", responses, "vote", seed).answer for seed in range(1000))
    assert winners == pytest.approx({"1": 500, "2": 500}, abs=50)


@pytest.mark.parametrize(
    ("settings", "said"), [({"t": 4}, "3 checkpoints count"), ({"steps": [3]}, "no step 3"), ({"k": 0}, "k=0")]
)
def test_what_cannot_be_sampled(run, settings, said):
    with pytest.raises(UserError, match=said):
        TemporalSampler(run.path, **settings)


def test_the_command(run, tmp_path, capsys):
    prompts = write_rows(tmp_path / "ask.jsonl", [{"prompt": "1+1="}, {"prompt": "2+2="}])
    keys = ["sample", f"out={run.path}", f"sample.prompts={prompts}", "sample.k=3", "sample.t=2", "eval.max_tokens=4"]
    tf_train(*keys, f"sample.output={tmp_path}/answers.jsonl")
    printed = capsys.readouterr().out
    assert [[r["step"] for r in json.loads(line)["responses"]] for line in printed.splitlines()] == [[10, 4, 10]] * 2
    assert (tmp_path / "answers.jsonl").read_text() == printed
