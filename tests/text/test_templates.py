"""Templates that are not the model's own."""

import pytest

from headrace.protocol.errors import StartupError
from headrace.text.chat import ChatTemplate
from headrace.text.loading import load_text
from headrace.text.tokenizer import Tokenizer

CHAT = [
    {"role": role, "content": text}
    for role, text in zip(["system", "user", "assistant", "user"], "SUAV", strict=True)
]
CHATML = (
    "".join(f"<|im_start|>{each['role']}\n{each['content']}<|im_end|>\n" for each in CHAT)
    + "<|im_start|>assistant\n"
)
LLAMA3 = "".join(f"<|start_header_id|>{m['role']}<|end_header_id|>\n\n{m['content']}<|eot_id|>" for m in CHAT)
TOOL = {"type": "function", "function": {"name": "f", "parameters": {}}}


@pytest.fixture(scope="module")
def template(make_folder):
    folder = make_folder()
    tokenizer = Tokenizer(folder)
    return lambda choice=None, model_id="": ChatTemplate(folder, tokenizer, model_id, choice)


@pytest.mark.parametrize(
    ("name", "model_id", "prompt"),
    [
        ("chatml", "someone/Dolphin-2", CHATML),
        ("qwen", "Qwen/Qwen2.5-7B", CHATML),
        (
            "llama3",
            "meta-llama/Llama-3.1-8B",
            f"<s>{LLAMA3}<|start_header_id|>assistant<|end_header_id|>\n\n",
        ),
        (
            "llama2",
            "huggyllama/llama-30b",
            "<s>[INST] <<SYS>>\nS\n<</SYS>>\n\nU [/INST] A </s><s>[INST] V [/INST]",
        ),
        ("mistral", "/llama/Mixtral-8x7B/", "<s>[INST] S\n\nU [/INST] A</s>[INST] V [/INST]"),
        (
            "phi",
            "microsoft/phi-2",
            "<|system|>\nS<|end|>\n<|user|>\nU<|end|>\n<|assistant|>\nA<|end|>\n<|user|>\nV<|end|>\n<|assistant|>\n",
        ),
        (
            "gemma",
            "google/gemma-2b",
            "<s><start_of_turn>user\nS\n\nU<end_of_turn>\n<start_of_turn>model\nA<end_of_turn>\n"
            "<start_of_turn>user\nV<end_of_turn>\n<start_of_turn>model\n",
        ),
    ],
)
def test_named(template, name, model_id, prompt):
    assert template(name).render(CHAT) == template(model_id=model_id).render(CHAT) == prompt
    ids = template(name).encode(CHAT)
    assert ids[0] == 1 != ids[1]


@pytest.mark.parametrize(
    ("text", "prompt"),
    [
        ("# {system}\nQ: {user}\nA: {assistant}\n", "# S\nQ: U\nA: A\nQ: V\nA: "),
        ("[{system}|{user}]{assistant}.", "[S|U]A.[|V]"),
        ('Q "\\é" {x} {user}\nA:\n', 'Q "\\é" {x} S\n\nU\nA:A\nQ "\\é" {x} V\nA:'),
        ("{% for m in messages %}{{ m.content }}\n{% endfor %}", "S\nU\nA\nV\n"),
    ],
)
def test_the_users_own_as_text_and_as_a_file_from_windows(template, tmp_path, text, prompt):
    (tmp_path / "t.txt").write_text(text, "utf-8-sig", newline="\r\n")
    assert template(text).render(CHAT) == template(str(tmp_path / "t.txt")).render(CHAT) == prompt


def test_a_placeholder_in_a_message_stays_text(template):
    messages = [{"role": "user", "content": "{system} {{ 1 }}"}]
    assert template("{system}<{user}>").render(messages) == "<{system} {{ 1 }}>"


@pytest.mark.parametrize(
    ("choice", "cause"), [("lama3", "llama3, llama2"), ("{usr}", "{user}"), ("{% for %}", "line 1")]
)
def test_a_bad_choice(template, choice, cause):
    with pytest.raises(StartupError, match=cause):
        template(choice)


def test_the_end_of_a_turn_ends_a_stream(make_folder, template):
    folder = make_folder(edit=lambda backend: backend.add_special_tokens(["<|end|>"]))
    text = load_text(folder, "Phi-3")
    assert text.end_token_ids == [2, text.tokenizer.token_to_id("<|end|>")]
    assert (template("chatml").end_token_ids, template("chatml").end_text) == ([], "<|im_end|>")


def test_tools_are_written_out_for_a_template_without_them(template):
    call = {"id": "1", "function": {"name": "f", "arguments": '{"a": 1}'}}
    messages = [
        CHAT[1],
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "content": "7"},
    ]
    prompt = template("chatml").render(messages, tools=[TOOL])
    assert '<tools>\n{"type": "function"' in prompt and "None" not in prompt
    assert 'assistant\n<tool_call>\n{"name": "f", "arguments": {"a": 1}}\n</tool_call><|im_end|>' in prompt
    assert "user\n<tool_response>\n7\n</tool_response>" in prompt

    own = template(
        "{{ tools[0].function.name }} {{ messages[1].tool_calls[0].function.arguments.a }} {{ mood }}"
    )
    assert own.render(messages, tools=[TOOL], variables={"mood": "calm"}) == "f 1 calm"
    assert 2 not in own.encode(messages, tools=[TOOL], variables={"mood": "</s>"})
