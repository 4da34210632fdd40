import json
import signal
import threading
import time
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from stored_outcomes import store_responses
from tiny import make_model
from transformers import AutoConfig, AutoModelForSequenceClassification

from tf_train import load_outcomes
from tf_train.cli import execute
from tf_train.config.schema import Judge
from tf_train.errors import RunError
from tf_train.grading import remote_judge
from tf_train.runtime import stop_request

PAIRS = [(str(number), "4") for number in range(50)]


def says(content, finish_reason="stop"):
    return 200, {}, {"choices": [{"message": {"content": content}, "finish_reason": finish_reason}]}


def refuses(status, message="no", **headers):
    return status, {name.replace("_", "-"): value for name, value in headers.items()}, {"error": {"message": message}}


@pytest.fixture
def server(monkeypatch):
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            with lock:
                served.requests.append(request)
                served.times.append(time.monotonic())
                status, headers, body = served.reply(request)
            self.send_response_only(status)
            for name, value in headers.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(json.dumps(body).encode())

    class Server(ThreadingHTTPServer):
        request_queue_size = 64

        def verdicts(self, pairs=PAIRS):
            batches = remote_judge.ask_server(Judge("any", self.url), pairs)
            return [verdict for batch in batches for _, verdict in batch]

    lock = threading.Lock()
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)
    monkeypatch.setattr(remote_judge, "PAUSES", (0.01, 0.01))
    with Server(("127.0.0.1", 0), Handler) as served:
        served.requests, served.times, served.url = [], [], f"http://127.0.0.1:{served.server_port}/v1"
        threading.Thread(target=served.serve_forever, args=(0.01,), daemon=True).start()
        yield served
        served.shutdown()


@pytest.mark.parametrize(
    "busy",
    [
        lambda: refuses(429, Retry_After="1"),
        lambda: refuses(503, Retry_After=formatdate(time.time() + 2.5, usegmt=True)),
        lambda: refuses(429, Retry_After="Sun, 06 Nov 1994 08:49:38 GMT", Date="Sun, 06 Nov 1994 08:49:37 GMT"),
    ],
    ids=["seconds", "date", "date by another clock"],
)
def test_all_threads_wait_as_long_as_one_is_told(server, busy):
    server.reply = lambda _: busy() if len(server.requests) == 1 else says("Yes")
    assert server.verdicts() == [True] * 50
    assert len(server.requests) == 51
    assert 1 <= server.times[1] - server.times[0] < 10


def test_a_rate_limit_is_sat_out_for_as_long_as_answers_come(server):
    def reply(_):
        recent = [moment for moment in granted if moment > time.monotonic() - 0.2]
        if len(recent) >= 5:
            return refuses(429, Retry_After="0.2")
        granted.append(time.monotonic())
        return says("No")

    granted, server.reply = [], reply
    assert server.verdicts() == [False] * 50


@pytest.mark.parametrize(
    ("reply", "said"),
    [
        (refuses(429, Retry_After="86400"), "a wait of 86,400 s"),
        (refuses(429, Retry_After="0"), "still busy"),
        (refuses(429, Retry_After="soon"), "still busy"),
        (says(""), "its reply is empty"),
        (says("No, wait, let me", "length"), "no verdict in 16,384 tokens"),
        (refuses(400, "max_tokens and temperature are bad"), "HTTP 400"),
    ],
)
def test_it_gives_up_and_says_why(server, reply, said):
    server.reply = lambda _: reply
    with pytest.raises(RunError, match=f"no verdict on 2 answers.*{said}"):
        server.verdicts(PAIRS[:2])
    assert len(server.requests) < 20


@pytest.mark.parametrize("raised", [stop_request.Stopped, KeyboardInterrupt])
def test_a_wait_can_be_interrupted(server, monkeypatch, raised):
    def interrupt():
        if raised is KeyboardInterrupt:
            signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR2)
        else:
            stop_request.received.set()

    def reply(_):
        threading.Timer(0.3, interrupt).start()
        return refuses(429, Retry_After="300")

    monkeypatch.setattr(stop_request, "received", threading.Event())
    before = signal.signal(signal.SIGUSR2, signal.default_int_handler)  # SIGINT may be ignored in a background job
    server.reply, started = reply, time.monotonic()
    try:
        with pytest.raises(raised):
            server.verdicts()
    finally:
        signal.signal(signal.SIGUSR2, before)
    assert time.monotonic() - started < 20
    assert len(server.requests) == 1


@pytest.mark.parametrize("empty", [says(""), says(None), says("<think>hm</think>\n"), (200, {}, {"choices": []})])
def test_an_empty_reply_is_asked_for_again(server, empty):
    server.reply = lambda _: empty if len(server.requests) == 1 else says("Yes")
    assert server.verdicts(PAIRS[:1]) == [True]


@pytest.mark.parametrize("thinking", [says("", "length"), says("<think>No", "length"), says("No, wait", "length")])
def test_a_reasoning_model(server, capsys, thinking):
    def reply(request):
        if "max_tokens" in request:
            return refuses(400, "Unsupported parameter: 'max_tokens'. Use 'max_completion_tokens' instead.")
        if "temperature" in request:
            return refuses(400, "Unsupported value: 'temperature' does not support 0 with this model.")
        return says("Yes") if request["max_completion_tokens"] > 10_000 else thinking

    server.reply = reply
    assert server.verdicts() == [True] * 50
    assert [sum(key in each for each in server.requests) for key in ("max_tokens", "temperature")] == [1, 2]
    assert capsys.readouterr().err.count("refuses temperature 0") == 1


def test_a_thought_that_outgrows_the_context_is_not_kept_as_an_answer_too_long_to_read(server):
    too_long = refuses(400, "'max_tokens' is too large. This model's maximum context length is 2048 tokens")
    server.reply = lambda request: too_long if request["max_tokens"] > 2048 else says("", "length")
    with pytest.raises(RunError, match="maximum context length"):
        server.verdicts(PAIRS[:1])
    server.reply = lambda _: too_long
    assert server.verdicts(PAIRS[:1]) == [None]


def test_a_failed_judge_does_not_hold_back_the_reward_model(server, tmp_path, computed, capsys):
    scorer = make_model(tmp_path / "scorer")
    config = AutoConfig.from_pretrained(scorer, num_labels=1, pad_token_id=0)
    AutoModelForSequenceClassification.from_config(config).save_pretrained(scorer)
    run = store_responses(tmp_path / "run", [r"\boxed{4}", r"\boxed{5}"])
    server.reply = lambda _: refuses(401)
    keys = ["judge.model=any", f"judge.url={server.url}", f"reward.model={scorer}"]
    assert execute(["grade", f"out={run.path}", *keys]) == 1
    assert "gave no verdict" in capsys.readouterr().err
    assert load_outcomes(run.path).reward.notna().tolist() == [True, True]
