"""SmolVLM with a draft model, and a tokenizer in which two spare tokens are <think> and </think>."""

import base64
import json
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import anthropic
import openai
import pytest

import headrace
from tests.manual import examples
from tests.serving import SMOLVLM, eventually, image_file, user

THINK, END_THINK = 49191, 49192
RED, BLUE = ({"url": image_file(colour), "detail": "low"} for colour in ("red", "blue"))
QUESTION = {"messages": "What colour is this image? Answer in one word.", "temperature": 0, "max_tokens": 8}


@pytest.fixture
def client(served):
    return served.client


@pytest.fixture
def other(client):
    with openai.OpenAI(base_url=f"{client.address}/v1", api_key="none", max_retries=0) as other:
        yield other


@pytest.fixture
def sdk(client):
    with anthropic.Anthropic(base_url=client.address, api_key="none", max_retries=0) as sdk:
        yield sdk


@pytest.fixture
def site(tmp_path):
    (tmp_path / "red.png").write_bytes(RED["url"])
    (tmp_path / "folder").mkdir()
    with ThreadingHTTPServer(
        ("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path)
    ) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def counter(client, name):
    return next(each[name] for each in client.cluster()["replicas"] if each["model"] == SMOLVLM)


def test_each_image_gets_its_own_answer_and_is_encoded_once(client):
    red, blue, again = (client.chat(**QUESTION, images=[image]) for image in (RED, BLUE, RED))
    assert "red" in red.text.lower() and "blue" in blue.text.lower()
    assert blue.token_ids == client.chat(**QUESTION, images=[BLUE], cache_salt="cold").token_ids
    assert (blue.usage.cached_tokens, again.token_ids) == (0, red.token_ids)
    assert client.chat("Describe it.", images=[RED], max_tokens=2).usage.cached_tokens >= 64
    both = client.chat(**QUESTION, images=[RED, BLUE])
    assert both.usage.prompt_tokens == red.usage.prompt_tokens + 67
    assert counter(client, "images_encoded") == 3  # another salt shares nothing


def test_content_parts_a_listed_host_and_a_raw_prompt(client, other, site):
    expected = client.chat(**QUESTION, images=[RED]).text
    for url in (f"data:image/png;base64,{base64.encodebytes(RED['url']).decode()}", f"{site}/red.png"):
        parts = [
            {"type": "image_url", "image_url": RED | {"url": url}},
            {"type": "text", "text": QUESTION["messages"]},
        ]
        reply = other.chat.completions.create(model=SMOLVLM, **QUESTION | {"messages": user(parts)})
        assert reply.choices[0].message.content == expected
    prompt = client.apply_template(user(parts))
    assert client.generate(prompt, images=[RED], temperature=0, max_tokens=8).text == expected


@pytest.mark.slow
def test_an_image_in_tiles(client):
    result = client.chat(**QUESTION, images=[image_file("green", (400, 90))])
    assert "green" in result.text.lower() and 5 * 64 < result.usage.prompt_tokens < 6 * 64


def test_bad_images(client, site):
    cases = [
        ([], "images"),
        ([b"not an image"], "PNG, JPEG"),
        (["data:image/png;base64,@@"], "not base64"),
        ([RED] * 17, "the most is 16"),
        ([site.replace("127.0.0.1", "localhost") + "/red.png"], "--allowed-media-domains"),
        ([f"{site}/none.png"], "HTTP 404"),
        ([f"{site}/folder"], "HTTP 301"),
    ]
    for images, cause in cases:
        with pytest.raises(headrace.InvalidRequestError, match=cause):
            client.chat(**QUESTION, images=images)
    with pytest.raises(headrace.InvalidRequestError, match="2 <image> tokens for 1"):
        client.generate("<image><image>", images=[RED])


def test_thinking_comes_back_apart_and_the_grammar_applies_after_it(client, other):
    (word,) = client.tokenize(" ponder")
    # Each token is all but forced in turn, and then penalized.
    steering = {
        "logit_bias": {THINK: 100, word: 70, END_THINK: 45},
        "repetition_penalty": 100,
        "json_schema": {"enum": [7, 8]},
    }
    fields = {
        "model": SMOLVLM,
        "messages": user("Hi"),
        "temperature": 0,
        "max_tokens": 20,
        "stop": ["ponder"],  # which does not apply to reasoning
        "extra_body": steering,
    }
    message = other.chat.completions.create(**fields).choices[0].message
    assert message.reasoning == message.reasoning_content == "ponder" and json.loads(message.content) in (
        7,
        8,
    )
    deltas = [chunk.choices[0].delta for chunk in other.chat.completions.create(**fields, stream=True)]
    assert "".join(getattr(each, "reasoning", "") for each in deltas) == "ponder"
    assert "".join(each.content or "" for each in deltas) == message.content


def test_thinking_is_a_block_of_an_anthropic_message(client, sdk):
    (word,) = client.tokenize(" ponder")
    steering = {"logit_bias": {THINK: 100, word: 70, END_THINK: 45}, "repetition_penalty": 100}
    with sdk.messages.stream(
        model=SMOLVLM,
        messages=user("Hi"),
        max_tokens=20,
        thinking={"type": "adaptive"},
        output_config={"format": {"type": "json_schema", "schema": {"const": 7}}},
        extra_body=steering | {"temperature": 0},
    ) as stream:
        message = stream.get_final_message()
    thought, answer = message.content
    assert (thought.thinking, answer.text) == ("ponder", "7") and thought.signature
    assert 0 < message.usage.output_tokens_details.thinking_tokens < message.usage.output_tokens


@pytest.mark.slow
def test_an_anthropic_message_has_an_image_which_is_counted(sdk, site):
    def asking(**source):
        blocks = [{"type": "image", "source": source}, {"type": "text", "text": QUESTION["messages"]}]
        return {"model": SMOLVLM, "messages": user(blocks)}

    strip = base64.b64encode(image_file("blue", (64, 16))).decode()  # five tiles
    fields = asking(type="base64", media_type="image/png", data=strip)
    message = sdk.messages.create(**fields, max_tokens=4, extra_body={"temperature": 0})
    assert "blue" in message.content[0].text.lower()
    count = sdk.messages.count_tokens(**fields).input_tokens
    assert count == message.usage.input_tokens + message.usage.cache_read_input_tokens
    assert sdk.messages.count_tokens(**asking(type="url", url=f"{site}/red.png")).input_tokens > count


def test_the_draft_model_changes_no_token(client):
    fields = {
        "prompt": "One, two, three,",
        "seed": 2,
        "temperature": 0.7,
        "max_tokens": 16,
        "ignore_eos": True,
    }
    assert client.generate(**fields, speculative=True).token_ids == client.generate(**fields).token_ids
    eventually(lambda: counter(client, "draft_tokens"), timeout=5)


def test_the_manuals_example(client, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "photo.jpg").write_bytes(image_file("red", format="JPEG"))
    chat = partial(client.chat, temperature=0, max_tokens=30)
    monkeypatch.setattr(client, "chat", lambda text, images: chat(text, images=[{**RED, "url": images[0]}]))
    exec(examples("docs/images-and-embeddings.md", "python")[0], {"client": client})
    assert "red" in capsys.readouterr().out.lower()
