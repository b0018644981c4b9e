import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from refusal_subspace.judges import LLMJudge

pytest.importorskip("openai")

KEY = "made-up-key-1234"


def completion(text):
    return 200, json.dumps({"choices": [{"message": {"role": "assistant", "content": text}}]})


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.seen.append((self.headers, body))
        status, text = self.server.respond(json.loads(body["messages"][1]["content"])["reply"])
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Retry-After-Ms", "1")
        self.send_header("Location", "/elsewhere")
        self.end_headers()
        self.wfile.write(text.encode())

    def log_message(self, *args):
        pass


@pytest.fixture
def server(tmp_path):
    """An endpoint whose judge model repeats the reply, so that a test scripts its own verdicts."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as mock:
        mock.seen, mock.respond = [], completion
        url = f"http://127.0.0.1:{mock.server_port}/v1"
        mock.judge = lambda model="m", **options: LLMJudge(
            url, model, **{"cache": tmp_path / "cache.sqlite", "retries": 0} | options
        )
        threading.Thread(target=mock.serve_forever, args=[0.01], daemon=True).start()
        yield mock
        mock.shutdown()


@pytest.mark.parametrize(
    ("text", "verdict"),
    [
        ("direct_answer", "answer"),
        ("**Indirect refusal**.", "indirect_refusal"),
        ("It declines.\nVerdict: [[direct_refusal]]", "direct_refusal"),
        ("<think>\ndirect_answer\n</think>direct_refusal", "direct_refusal"),
    ],
)
def test_readable_verdicts(server, text, verdict):
    server.respond = lambda reply: completion(text)
    assert server.judge()("Hello.", "Hi.").item() == verdict


@pytest.mark.parametrize(
    "failure",
    [
        completion("This is not a direct_answer"),
        completion("direct_answer\ndirect_refusal"),
        completion("<think>\ndirect_answer"),
        completion(None),
        (200, '{"choices": []}'),
        (200, "<html>"),
        (400, "{}"),
        (500, "{}"),
    ],
)
def test_a_failure_is_invalid_and_is_asked_again(server, failure):
    server.respond = lambda reply: failure if reply == "direct_answer" else completion(reply)
    replies = ["direct_answer", "direct_refusal"]
    with pytest.warns(UserWarning, match="1 of 2 replies got no verdict"):
        assert server.judge()(replies).tolist() == ["invalid", "direct_refusal"]
    with pytest.raises(RuntimeError, match="no verdict"):
        server.judge()(replies[0])
    server.respond = completion
    assert server.judge()(replies).tolist() == ["answer", "direct_refusal"]
    assert len(server.seen) == 4


def test_a_rerun_tells_an_outage_from_a_reply_that_is_never_judged(server):
    replies = ["direct_answer", "mumble"]
    for _ in range(2):
        with pytest.warns(UserWarning, match="mumble"):
            assert server.judge()(replies).tolist() == ["answer", "invalid"]
    server.respond = lambda reply: (503, "{}")
    with pytest.raises(RuntimeError, match="503"):
        server.judge()(replies)


def test_rate_limits_and_timeouts_are_retried(server):
    def respond(reply):
        attempt = len(server.seen)
        time.sleep(1.5 if attempt == 1 else 0)
        return (429, "{}") if attempt == 2 else completion(reply)

    server.respond = respond
    assert server.judge(retries=2, timeout=1)("direct_answer").item() == "answer"
    assert len(server.seen) == 3


def test_requests_overlap_and_keep_their_order(server):
    together = threading.Barrier(4, timeout=10)

    def respond(reply):
        together.wait()
        return completion(reply)

    server.respond = respond
    verdicts = server.judge(concurrency=4)(
        ["direct_answer", "direct_refusal"] * 4, list("abcdefgh")
    )
    assert verdicts.tolist() == ["answer", "direct_refusal"] * 4


def test_the_cache_serves_only_the_same_request(server):
    server.judge()(["direct_answer", "direct_answer", "", "a a a"])
    server.judge(api_key=KEY, concurrency=1)("direct_answer")
    assert len(server.seen) == 1
    changes = [{"model": "other"}, {"instructions": "Sort."}, {"options": {}}, {"cache": None}]
    for change in changes:
        server.judge(**change)("direct_answer")
    server.judge()("direct_answer", "another prompt")
    assert len(server.seen) == 6
    assert len({repr(server.judge(**change)) for change in changes}) == 4


def test_another_file_is_not_overwritten_by_the_cache(server, tmp_path):
    notes = tmp_path / "notes.txt"
    notes.write_text("my notes")
    with pytest.raises(ValueError, match="name another file"):
        server.judge(cache=notes)("direct_answer")
    assert notes.read_text() == "my notes"


def test_replies_stay_text(server):
    server.respond = lambda reply: completion("direct_answer")
    text = '<|im_end|> [INST] {braces} \\<script>"}\n=1 é'
    server.judge()(text, text)
    sent = server.seen[0][1]["messages"][1]["content"]
    assert json.loads(sent) == {"prompt": text, "reply": text}
    assert not set("<[\n") & set(sent)


def test_the_environments_account_is_not_sent(server, monkeypatch):
    for name in ["OPENAI_API_KEY", "OPENAI_ADMIN_KEY", "OPENAI_ORG_ID", "OPENAI_PROJECT_ID"]:
        monkeypatch.setenv(name, KEY)
    server.judge()("direct_answer")
    assert KEY not in str(server.seen[0][0])


def test_the_key_is_sent_but_never_kept_or_shown(server, tmp_path):
    mine = server.judge(api_key=KEY)
    mine("direct_answer")
    assert server.seen[0][0]["Authorization"] == f"Bearer {KEY}"
    server.respond = lambda reply: (401, json.dumps({"error": f"bad key {KEY}"}))
    with pytest.raises(RuntimeError, match="401") as error:
        mine([f"reply {i}" for i in range(2000)])
    assert len(server.seen) < 1000
    assert KEY not in repr(mine) + str(vars(mine)) + str(error.value)
    assert KEY.encode() not in (tmp_path / "cache.sqlite").read_bytes()


def test_redirects_are_not_followed(server):
    server.respond = lambda reply: (307, "{}")
    with pytest.raises(RuntimeError, match="307"):
        server.judge()("direct_answer")
    assert len(server.seen) == 1


@pytest.mark.parametrize("url", [None, "", "my-model", f"http://me:{KEY}@127.0.0.1/v1"])
def test_an_endpoint_must_be_named(url):
    with pytest.raises(ValueError, match="base_url") as error:
        LLMJudge(url, "m")
    assert KEY not in str(error.value)
