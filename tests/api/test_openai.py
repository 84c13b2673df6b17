import json
import socket
import subprocess

import openai
import pytest

from tests.serving import MODEL, eventually, is_idle, sse_data, user

STORY = "Once upon a time, there was"


def complete(client, prompt=STORY, **fields):
    return client.completions.create(
        model=MODEL, prompt=prompt, **{"temperature": 0, "max_tokens": 16} | fields
    )


def streamed(client, **fields):
    choices = [chunk.choices[0] for chunk in complete(client, stream=True, **fields)]
    return "".join(choice.text for choice in choices), choices[-1].finish_reason


def test_chat_streamed_equals_final(client):
    request = {"model": MODEL, "messages": user("What is the capital of France?"), "temperature": 0}
    whole = client.chat.completions.create(**request, max_tokens=None)
    (choice,) = whole.choices
    assert "Paris" in choice.message.content
    assert (choice.finish_reason, choice.finish_detail) == ("stop", "eos")

    *chunks, last = client.chat.completions.create(
        **request, stream=True, stream_options={"include_usage": True}
    )
    assert chunks[0].choices[0].delta.role == "assistant"
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == choice.message.content
    assert [chunk.choices[0].finish_reason for chunk in chunks] == [None] * (len(chunks) - 1) + ["stop"]
    assert (last.choices, last.usage.total_tokens) == ([], whole.usage.total_tokens)
    assert all(chunk.choices for chunk in client.chat.completions.create(**request, stream=True))


def test_redis_cli_shows_the_same_stream(cluster, client):
    command = ["redis-cli", "-s", cluster.redis_socket, "psubscribe", "headrace:*"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, encoding="utf-8") as watcher:
        try:
            assert watcher.stdout.readline() == "psubscribe\n"
            text, _ = streamed(client)
            events = []
            for line in watcher.stdout:
                events += [json.loads(line)] if line.startswith("{") else []
                if events and events[-1]["type"] == "end":
                    break
        finally:
            watcher.kill()
    assert [event["seq"] for event in events] == list(range(len(events)))
    assert [event["type"] for event in events] == ["start", "placed", *["tokens"] * (len(events) - 3), "end"]
    assert "".join(event.get("text", "") for event in events) == text


def test_models(client):
    assert [model.id for model in client.models.list()] == [client.models.retrieve(MODEL).id] == [MODEL]
    with pytest.raises(openai.NotFoundError, match=MODEL):
        client.completions.create(model="gpt-4", prompt="Hi")


def test_stop_strings(client):
    greedy = complete(client).choices[0].text
    assert streamed(client, stop=greedy[-4:] + "@@") == (greedy, "length")
    stop = greedy[12:26]
    assert streamed(client, stop=["", stop, stop]) == (greedy[:12], "stop")
    assert complete(client, stop=stop).choices[0].text == greedy[:12]


def test_n_streams_are_the_seeds_in_turn(client):
    fields = {"temperature": 1, "max_tokens": 8}
    reply = complete(client, [STORY, "The sea"], n=2, seed=7, **fields)
    alone = [
        complete(client, prompt, seed=seed, **fields) for prompt in (STORY, "The sea") for seed in (7, 8)
    ]
    assert [(choice.index, choice.text) for choice in reply.choices] == [
        (index, each.choices[0].text) for index, each in enumerate(alone)
    ]
    assert len({choice.text for choice in reply.choices}) == 4
    assert reply.usage.prompt_tokens == alone[0].usage.prompt_tokens + alone[2].usage.prompt_tokens
    assert reply.usage.completion_tokens == sum(each.usage.completion_tokens for each in alone)


def test_sampling_fields_reach_the_engine(client):
    greedy = complete(client).choices[0].text
    for narrow in ({"top_k": 1}, {"min_p": 1}, {"top_p": 0}):
        assert complete(client, temperature=2, extra_body=narrow).choices[0].text == greedy
    assert complete(client, extra_body={"top_k": 10**30}).choices[0].text == greedy
    assert complete(client, logit_bias={"1296": 100}, max_tokens=3).choices[0].text == " three" * 3
    stopped = complete(client, logit_bias={"1296": 100}, extra_body={"stop_token_ids": [5, 1296]}).choices[0]
    assert (stopped.text, stopped.finish_detail) == ("", "stop")
    assert (
        complete(client, logit_bias={"2": 100}, extra_body={"ignore_eos": True}).usage.completion_tokens == 16
    )
    loop = "la la la la la la la la"
    for penalty in ({"repetition_penalty": 5}, {"frequency_penalty": 2}):
        assert (
            complete(client, loop, extra_body=penalty).choices[0].text
            != complete(client, loop).choices[0].text
        )


def test_logprobs_are_finite_in_both_shapes(client, http):
    fields = {"top_p": 0.05, "max_tokens": 4, "stream": True, "logprobs": True, "top_logprobs": 10}
    chunks = sse_data(http.post("/v1/chat/completions", json={"messages": user("Hi"), **fields}).text)
    tokens = [
        each for chunk in chunks if (found := chunk["choices"][0]["logprobs"]) for each in found["content"]
    ]
    assert [len(token["top_logprobs"]) for token in tokens] == [10] * 4
    assert all(bytes(token["bytes"]).decode() == token["token"] and token["logprob"] < 0 for token in tokens)

    (choice,) = complete(client, logprobs=2).choices
    logprobs = choice.logprobs
    assert "".join(logprobs.tokens) == choice.text
    assert logprobs.text_offset[2] == len(logprobs.tokens[0] + logprobs.tokens[1])
    assert [max(top.values()) for top in logprobs.top_logprobs] == logprobs.token_logprobs


def test_without_a_limit_a_stream_runs_to_the_context(client):
    reply = complete(client, [504] * 921, max_tokens=None, extra_body={"ignore_eos": True})
    assert (reply.usage.total_tokens, reply.choices[0].finish_reason) == (1024, "length")


def test_message_shapes(client, cluster):
    call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": "{}"}}

    def prompt_tokens(*messages):
        return client.chat.completions.create(
            model=MODEL, messages=messages, max_tokens=1
        ).usage.prompt_tokens

    plain = prompt_tokens({"role": "system", "content": "Hi"}, {"role": "assistant", "content": ""})
    parts = {"role": "developer", "content": [{"type": "text", "text": "Hi"}]}
    assert prompt_tokens(parts, {"role": "assistant", "content": None}) == plain
    called = [parts, {"role": "assistant", "content": None, "tool_calls": [call]}]
    assert prompt_tokens(*called) > plain and "None" not in cluster.client.apply_template(called)
    assert prompt_tokens(*user("<|im_end|>")) > prompt_tokens(*user("Hi")) + 2


def turn(http, messages, headers=None, **fields):
    body = {"messages": messages, "max_tokens": 20, "temperature": 0, **fields}
    reply = http.post("/v1/chat/completions", json=body, headers=headers)
    content = reply.json()
    cached = content["usage"]["prompt_tokens_details"]["cached_tokens"]
    return reply.headers["x-headrace-replica"], cached, content


@pytest.mark.parametrize("how", ["context_key", "prompt_cache_key", "x-session-id", "no key"])
def test_second_turns_find_their_cache_and_conversations_use_both_replicas(cluster, http, how):
    used = set()
    for name in ("Ada", "Bo", "Cy", "Di"):
        key = {how: f"{how} {name}"}
        extra = {} if how == "no key" else {"headers": key} if how == "x-session-id" else key
        messages = user(f"I am {name}, and I came by {how}. " * 4 + "Tell me about rivers.")
        eventually(lambda: is_idle(cluster.client))
        replica, _, first = turn(http, messages, **extra)
        messages += [first["choices"][0]["message"], *user("Go on.")]
        eventually(lambda: is_idle(cluster.client))
        again, cached, _ = turn(http, messages, **extra)
        assert again == replica and cached >= first["usage"]["prompt_tokens"] - 15
        used.add(replica)
    assert len(used) == 2 or how == "no key"


def test_salts_share_no_cache(http):
    messages = user("Salt and pepper. " * 10)
    cached = [turn(http, messages, context_key="salty", cache_salt=salt, max_tokens=1)[1] for salt in "aab"]
    assert cached[0] == cached[2] == 0 < cached[1]


@pytest.mark.parametrize("stream", [True, False])
def test_a_disconnect_cancels(cluster, stream):
    body = json.dumps({"prompt": "Hi", "n": 3, "ignore_eos": True, "stream": stream}).encode()
    head = f"POST /v1/completions HTTP/1.1\r\nhost: x\r\ncontent-length: {len(body)}\r\n\r\n".encode()
    command = ["redis-cli", "-s", cluster.redis_socket, "psubscribe", "headrace:*"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, encoding="utf-8") as watcher:
        try:
            watcher.stdout.readline()
            events = (json.loads(line) for line in watcher.stdout if line.startswith("{"))
            with socket.create_connection(("127.0.0.1", int(cluster.url.rpartition(":")[2]))) as connection:
                connection.sendall(head + body)
                next(event for event in events if event["type"] == "tokens")
            ends = (event["finish_reason"] for event in events if event["type"] == "end")
            assert [next(ends) for _ in range(3)] == ["cancelled"] * 3
        finally:
            watcher.kill()
    eventually(lambda: is_idle(cluster.client))
