import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pandas as pd
import pytest
from commands import snapshot, tf_train
from stored_outcomes import store_responses
from tiny import load_plainly, log_likelihood, make_model
from transformers import AutoTokenizer

from tf_train import Run, load_outcomes
from tf_train.cli import execute
from tf_train.grading import grader, remote_judge
from tf_train.grading.judge import question

RESPONSES = [r"\boxed{4}", r"Secret working. \boxed{\text{four}}", r"\boxed{5}", r"Again \boxed{5}", "No idea"]
KEY = "sk-made-up-0123"


@pytest.fixture
def server(monkeypatch, computed):
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            text = json.loads(self.rfile.read(int(self.headers["Content-Length"])))["messages"][0]["content"]
            served.asked.append((self.path, self.headers["Authorization"], text))
            status, reply = served.reply(text)
            self.send_response(status)
            self.end_headers()
            self.wfile.write(json.dumps({"choices": [{"message": {"content": reply}}]}).encode())

        def log_message(self, *_):
            pass

    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    monkeypatch.setattr(remote_judge, "PAUSES", (0,))
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as served:
        served.asked, served.reply = [], lambda text: (200, "Yes." if "four" in text else "no")
        served.keys = ["judge.model=any", f"judge.url=http://127.0.0.1:{served.server_port}/v1"]
        threading.Thread(target=served.serve_forever, args=(0.01,), daemon=True).start()
        yield served
        served.shutdown()


def test_rejected_answers_are_judged_once_and_stored_apart(tmp_path, server, monkeypatch):
    run = store_responses(tmp_path, RESPONSES)
    tf_train("grade", f"out={tmp_path}", *server.keys)
    outcomes = load_outcomes(tmp_path)
    assert outcomes.rule_correct.tolist() == [True, False, False, False, False]
    assert outcomes.judge_correct.tolist() == [None, True, False, False, None]
    assert outcomes.correct.tolist() == [True, True, False, False, False]
    assert [each[:2] for each in server.asked] == [("/v1/chat/completions", f"Bearer {KEY}")] * 2
    assert not any("Secret" in text or "2+2" in text for *_, text in server.asked)
    assert pd.read_csv(run.report / "accuracy.csv")[["accuracy", "rule_accuracy"]].values.tolist() == [[0.4, 0.2]]

    store_responses(tmp_path, RESPONSES, step=2)
    monkeypatch.setattr(grader, "GRADER_VERSION", "rules-next")
    tf_train("grade", f"out={tmp_path}")
    assert (load_outcomes(tmp_path).correct.sum(), len(server.asked)) == (4, 2)
    assert not any(KEY.encode() in content for content in snapshot(tmp_path).values())

    tf_train("grade", f"out={tmp_path}", "judge.model=null")
    assert load_outcomes(tmp_path).correct.sum() == 2


@pytest.mark.parametrize("failure", [(500, "down"), (401, f"bad key {KEY}"), (200, "Not sure, yes or no"), (200, None)])
def test_a_failure_is_no_verdict_and_the_next_command_goes_on(tmp_path, server, capsys, failure):
    run, working = store_responses(tmp_path, RESPONSES), server.reply
    server.reply = lambda text: failure if "four" in text else working(text)
    assert execute(["grade", f"out={tmp_path}", *server.keys]) == 1
    said = "".join(capsys.readouterr())
    assert "no verdict on 1 answers" in said
    assert "await the judge" in " ".join(Run(tmp_path).notes)
    assert not any(KEY.encode() in content for content in [said.encode(), *snapshot(run.path).values()])
    assert load_outcomes(tmp_path).judge_correct.tolist() == [None, None, False, False, None]
    server.asked, server.reply = [], working
    tf_train("grade", f"out={tmp_path}")
    assert (load_outcomes(tmp_path).correct.sum(), len(server.asked)) == (2, 1)


def test_a_key_in_the_config_is_refused(refused):
    assert "secret" not in refused("grade", "judge.url=http://me:secret@host/v1")
    assert KEY not in refused("grade", f"judge.key_variable={KEY}")


def test_a_local_judge_compares_the_likelihoods_of_yes_and_no(tmp_path, computed, capsys):
    judge = make_model(tmp_path / "judge", initializer_range=1.0)
    answers = [*map(str, range(5, 25)), "9" * 50 + "x" * 1500]
    store_responses(tmp_path / "run", [f"\\boxed{{{each}}}" for each in answers])
    tf_train("grade", f"out={tmp_path}/run", f"judge.model={judge}")
    model, tokenizer = load_plainly(judge, judge), AutoTokenizer.from_pretrained(judge)

    def likelier_yes(answer):
        prompt = tokenizer.encode(f"<user>{question((answer, '4'))}<end>\n<assistant>")
        chances = [2.718281828 ** log_likelihood(model, prompt, tokenizer.encode(w)[1:]) for w in WORDS]
        return chances[0] + chances[1] > chances[2] + chances[3]

    WORDS = ["Yes", "yes", "No", "no"]
    assert load_outcomes(tmp_path / "run").judge_correct.tolist() == [*map(likelier_yes, answers[:-1]), None]
    assert "1 distinct answers are too long for the judge" in capsys.readouterr().err


def test_verdicts_outlive_newer_rules_on_a_machine_that_cannot_run_the_judge(tmp_path, computed, monkeypatch):
    judge = make_model(tmp_path / "judge", initializer_range=1.0)
    store_responses(tmp_path / "run", RESPONSES)
    tf_train("grade", f"out={tmp_path}/run", f"judge.model={judge}")
    before = load_outcomes(tmp_path / "run").drop(columns="grader")
    assert before.judge_correct.notna().sum() == 3
    computed.clear()
    monkeypatch.setattr(grader, "GRADER_VERSION", "rules-next")
    tf_train("grade", f"out={tmp_path}/run", "judge.optional=true")
    after = load_outcomes(tmp_path / "run")
    assert (set(after.grader), computed) == ({"rules-next"}, [])
    pd.testing.assert_frame_equal(after[before.columns], before)


def test_more_gpus_than_there_are(tmp_path, refused, capsys):
    store_responses(tmp_path, RESPONSES)
    assert "judge.gpus=2, and a node here has 0" in refused(
        "grade", f"out={tmp_path}", "judge.model=a/b", "judge.gpus=2"
    )
    tf_train("grade", f"out={tmp_path}", "judge.model=a/b", "judge.gpus=2", "judge.optional=true")
    assert "is left out: it needs 2 GPUs" in capsys.readouterr().err
