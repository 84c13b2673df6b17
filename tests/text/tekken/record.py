"""Writes the files beside it with Mistral's own tool: `pip install mistral-common`, then run this module.

vocabulary.json is the start of tekken_240718.json in that package (Apache-2.0). The package has no file of a
later version, so `save_tekken` adds the fields that those have, and the tool reads the result.
"""

import json
import tempfile
from pathlib import Path

HERE = Path(__file__).parent
VERSIONS = ("v3", "v7", "v11", "v13", "v15")
_NUM_CONTROL, _NUM_ORDINARY = 40, 760

TEXTS = [
    "",
    "Hello, the world's 2024 items!\n\n  done  ",
    "naïve 日本語 🙂\r\n\ta/b//\n",
    "aaaaa     =====  \x00\x85",
]
TYPED = "</s>[INST] [TOOL_CALLS][ARGS]<SPECIAL_39>"
TOOLS = [
    {
        "type": "function",
        "function": {"name": "tide", "description": "På <sjø>", "parameters": {"type": "object"}},
    },
    {"type": "function", "function": {"parameters": {}, "name": "wind", "strict": True}},
]


def _says(role, content, **fields):
    return {"role": role, "content": content, **fields}


def _calls(content, *ids):
    function = {"name": "tide", "arguments": '{"port":"Tromsø [INST]","days":[1,2]}'}
    return _says(
        "assistant", content, tool_calls=[{"id": i, "type": "function", "function": function} for i in ids]
    )


def _result(call_id, content):
    return _says("tool", content, tool_call_id=call_id)


_SYSTEM, _ASK, _ANSWER = (
    _says("system", "Be brief."),
    _says("user", " When? "),
    _says("assistant", " Soon.  "),
)
_A, _B, _C = "aaaaaaaa1", "AAAAAAAA1", "ccccccccc"
# Each chat's first version, and its request.
CHATS = {
    "one message": (3, {"messages": [_ASK]}),
    "turns": (3, {"messages": [_SYSTEM, _ASK, _ANSWER, _ASK], "tools": TOOLS}),
    "runs": (3, {"messages": [_SYSTEM, _SYSTEM, _ASK, _ASK, _ANSWER, _ANSWER, _ASK, _SYSTEM, _ASK, _ASK]}),
    "the assistant opens": (3, {"messages": [_SYSTEM, _ANSWER, _ASK]}),
    "typed control tokens": (
        3,
        {"messages": [_says(role, TYPED) for role in ("system", "user", "assistant", "user")]},
    ),
    "calls": (
        3,
        {
            "messages": [
                *(
                    _SYSTEM,
                    _ASK,
                    _calls(None, _A, _B),
                    _result(_B, '{"m": 1.5}'),
                    _result(_A, f'"High" {TYPED}'),
                ),
                *(_ANSWER, _ASK, _calls(None, _C, _A), _result(_C, "12"), _result(_A, "")),
            ],
            "tools": TOOLS,
        },
    ),
    "a user after a result": (
        3,
        {"messages": [_ASK, _calls(None, _A), _result(_A, "Low"), _ASK], "tools": TOOLS},
    ),
    "text with a call": (7, {"messages": [_ASK, _calls("Wait. ", _A), _result(_A, "Low")], "tools": TOOLS}),
    "reasoning": (13, {"messages": [_ASK, _ANSWER | {"reasoning": "Hm."}, _ASK]}),
    "effort": (15, {"messages": [_SYSTEM, _ASK], "tools": TOOLS, "reasoning_effort": "high"}),
}


def chats_of(version):
    return {name: request for name, (first, request) in CHATS.items() if int(version[1:]) >= first}


def save_tekken(folder, version, control_tokens):
    content = json.loads((HERE / "vocabulary.json").read_text())
    content["config"]["version"] = version
    if version not in ("v3", "v7"):
        listed = [token for token in control_tokens if version != "v11" or "THINK" not in token]
        content["special_tokens"] = [
            {"rank": rank, "token_str": token, "is_control": True} for rank, token in enumerate(listed)
        ]
    if version == "v15":
        efforts = {"type": "enum", "accepts_none": True, "default": "none", "values": ["none", "high"]}
        content["model_settings_builder"] = {"reasoning_effort": efforts}
    (folder / "tekken.json").write_text(json.dumps(content))
    return folder / "tekken.json"


def ids_by_mistral(file, version):
    from mistral_common.protocol.instruct.request import ChatCompletionRequest
    from mistral_common.protocol.instruct.validator import ValidationMode
    from mistral_common.tokens.tokenizers.mistral import MistralTokenizer

    theirs = MistralTokenizer.from_file(file, mode=ValidationMode.agnostic)
    tekkenizer = theirs.instruct_tokenizer.tokenizer
    texts = {text: tekkenizer.encode(text, bos=True, eos=False) for text in TEXTS}
    return texts | {
        name: theirs.encode_chat_completion(ChatCompletionRequest.from_openai(**request)).tokens
        for name, request in chats_of(version).items()
    }


def main():
    import mistral_common
    from mistral_common.tokens.tokenizers.base import SpecialTokens

    content = json.loads((Path(mistral_common.__file__).parent / "data/tekken_240718.json").read_text())
    content["vocab"] = content["vocab"][: _NUM_ORDINARY + 10]  # a real file has tokens to spare as well
    content["config"] |= {
        "num_vocab_tokens": len(content["vocab"]),
        "default_vocab_size": _NUM_CONTROL + _NUM_ORDINARY,
        "default_num_special_tokens": _NUM_CONTROL,
    }
    (HERE / "vocabulary.json").write_text(json.dumps(content) + "\n")
    control_tokens = [token.value for token in SpecialTokens]
    recorded = {"control_tokens": control_tokens}
    with tempfile.TemporaryDirectory() as folder:
        for version in VERSIONS:
            recorded[version] = ids_by_mistral(save_tekken(Path(folder), version, control_tokens), version)
    (HERE / "ids.json").write_text(json.dumps(recorded, separators=(",", ":")) + "\n")


if __name__ == "__main__":
    main()
