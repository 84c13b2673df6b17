import json

import httpx
import pytest
from starlette.responses import PlainTextResponse

from headrace.api import bodies
from headrace.api.anthropic.errors import anthropic_error
from headrace.api.anthropic.request import MessagesRequest
from headrace.api.draining import Drain
from headrace.api.tenants import RequireKey, Tenants, tenant
from headrace.api.wire import error_response
from headrace.protocol.errors import InvalidRequestError, QueueFullError
from headrace.settings import Settings
from tests.serving import user

CACHED = {"cache_control": {"type": "ephemeral", "ttl": "1h"}}
TOOL = {"name": "f", "input_schema": {"type": "object"}}
CALL = {"type": "tool_use", "id": "toolu_a", "name": "f", "input": {"n": 1}}
FORMAT = {"type": "json_schema", "schema": {"type": "object"}}


def to_chat(**fields):
    body = json.dumps({"max_tokens": 5, "messages": user("Hi")} | fields).encode()
    return bodies.parse_body(body, MessagesRequest).to_chat()


def text(words, **more):
    return {"type": "text", "text": words, **more}


def assistant(*blocks):
    return {"role": "assistant", "content": list(blocks)}


def outline(chat):
    """Each message's role and parts."""
    return [
        (each.role, [part.text if part.type == "text" else part.image_url.url for part in each.parts])
        for each in chat.messages
    ]


def test_a_coding_agents_request():
    image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}
    thoughts = [
        {"type": "thinking", "thinking": "Hm", "signature": "x"},
        {"type": "redacted_thinking", "data": "x"},
    ]
    results = [
        text("Go on"),
        {"type": "tool_result", "tool_use_id": "toolu_a", "content": [text("One"), image], **CACHED},
        {"type": "tool_result", "tool_use_id": "b", "content": "No file", "is_error": True},
    ]
    chat = to_chat(
        system=[text("x-anthropic-billing-header: cc_version=2; cch=fa690;"), text("Be brief", **CACHED)],
        messages=[*user("Hi"), assistant(*thoughts, CALL), assistant(CALL | {"id": "b"}), *user(results)],
        tools=[TOOL | CACHED | {"description": "F", "defer_loading": True, "input_examples": [{"n": 1}]}],
        tool_choice={"type": "tool", "name": "f", "disable_parallel_tool_use": True},
        context_management={"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
        metadata={"user_id": "ada"},
        top_k=3,
    )
    assert outline(chat) == [
        ("system", ["Be brief"]),
        ("user", ["Hi"]),
        ("assistant", []),
        ("tool", ["One", "data:image/png;base64,AAAA"]),
        ("tool", ["Error:", "No file"]),
        ("user", ["Go on"]),
    ]
    asked, first, second = chat.messages[2:5]
    assert asked.reasoning_content == "Hm"
    assert (
        [each["id"] for each in asked.tool_calls] == [first.tool_call_id, second.tool_call_id] == ["a", "b"]
    )
    assert chat.tools[0].function.description == 'F\nExample input: {"n":1}'
    assert (chat.named_tool, chat.parallel_tool_calls, chat.top_k) == ("f", False, 3)


def test_a_later_system_message_stays_where_it_is():
    def system(words, **more):
        return {"role": "system", "content": words, **more}

    result = {"type": "tool_result", "tool_use_id": "toolu_a"}
    once = {"clear_at": "next_user_message"}
    messages = [
        system("B"),
        *user("C"),
        system("Gone", **once),
        assistant(CALL),
        *user([result]),
        system("D", **once),
    ]
    expected = [("system", ["A", "B"]), ("user", ["C"]), ("assistant", []), ("tool", ["D"])]
    assert outline(to_chat(system="A", messages=messages)) == expected


def test_documents_and_search_results_are_text():
    blocks = [
        {
            "type": "document",
            "title": "A",
            "source": {"type": "text", "media_type": "text/plain", "data": "B"},
        },
        {"type": "document", "source": {"type": "content", "content": "C"}, "citations": {"enabled": False}},
        {"type": "search_result", "title": "D", "source": "E", "content": [text("F")]},
        {"type": "image", "source": {"type": "url", "url": "G"}},
    ]
    assert outline(to_chat(messages=user(blocks))) == [("user", list("ABCDEFG"))]


def test_only_a_prefill_with_text_is_continued():
    assert to_chat(messages=[*user("Hi"), assistant(text("{"))]).continue_final_message
    empty = to_chat(messages=[*user("Hi"), assistant(text(""))])
    assert not empty.continue_final_message and outline(empty) == [("user", ["Hi"])]


@pytest.mark.parametrize(
    ("fields", "effort"),
    [
        ({}, "none"),
        ({"thinking": {"type": "disabled"}, "output_config": {"effort": "high"}}, "none"),
        ({"thinking": {"type": "adaptive", "display": "omitted"}}, "medium"),
        ({"thinking": {"type": "adaptive"}, "output_config": {"effort": "max"}}, "max"),
        ({"thinking": {"type": "enabled", "budget_tokens": 1024}}, "low"),
        ({"thinking": {"type": "enabled", "budget_tokens": 31999}}, "high"),
    ],
)
def test_thinking_sets_the_effort(fields, effort):
    assert to_chat(**fields).reasoning_effort == effort


PDF = {"type": "document", "source": {"type": "base64", "media_type": "application/pdf", "data": ""}}
CITED = {"type": "document", "source": {"type": "text", "data": "A"}, "citations": {"enabled": True}}


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"messages": []}, "`messages` is invalid"),
        ({"messages": [assistant()]}, "`messages` is invalid"),
        ({"messages": [{"role": "tool", "content": "a"}]}, "`messages.0` has the role 'tool'"),
        ({"messages": [{"content": "a"}]}, "`messages.0` needs a `role`"),
        ({"messages": user(None)}, "`messages.0.content` must be a string or a list of blocks"),
        ({"messages": user([{"type": "text"}])}, "`messages.0.content.0.text.text` is required"),
        ({"messages": user([CALL])}, "`messages.0.content.0` has the type 'tool_use'"),
        ({"messages": user([{"type": "x" * 9999}])}, "`messages.0.content.0` has the type"),
        ({"messages": [assistant({"type": "server_tool_use"})]}, "'server_tool_use'"),
        ({"messages": user([PDF])}, "`messages.0.content.0.document.source` is a PDF"),
        ({"messages": user([CITED])}, "citations` is not supported"),
        ({"messages": user([{"type": "image", "source": {"type": "file"}}])}, "source` has the type 'file'"),
        ({"messages": [*user("a"), assistant(CALL)]}, "`messages` ends with the assistant's turn"),
        ({"messages": [assistant(text("{"))], "output_format": FORMAT}, "`output_config.format` cannot"),
        (
            {"tools": [{"type": "web_search_20250305", "name": "f"}]},
            "`tools.0.type` is 'web_search_20250305'",
        ),
        ({"tools": [{"name": "f"}]}, "`tools.0.input_schema` is required"),
        ({"tools": [TOOL | {"name": "a b"}]}, "`tools.0.name` is invalid"),
        ({"tools": [TOOL, TOOL]}, "`tools` has two"),
        ({"tools": [TOOL], "tool_choice": {"type": "tool", "name": "g"}}, "`tool_choice`"),
        ({"tool_choice": "auto"}, "`tool_choice` is invalid"),
        ({"stop_sequences": ["a"] * 33}, "`stop_sequences` is invalid"),
        ({"stop": ["a"]}, "`stop` is not supported"),
        ({"thinking": {"type": "enabled"}}, "budget_tokens` is required"),
        ({"mcp_servers": [{}]}, "`mcp_servers` is unknown or not supported"),
        (
            {"context_management": {"edits": [{"type": "compact_20260112"}]}},
            "`context_management.edits.0.type`",
        ),
        ({"temprature": 1}, "`temprature` is unknown"),
    ],
)
def test_a_refusal_names_the_field(fields, cause):
    with pytest.raises(InvalidRequestError) as caught:
        to_chat(**fields)
    message = anthropic_error(caught.value, "")["error"]["message"]
    assert cause in message and len(message) < 300


def caller(app):
    return httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://gateway")


@pytest.mark.anyio
async def test_x_api_key_is_the_same_tenant_as_the_bearer_token():
    async def app(scope, receive, send):
        await PlainTextResponse(tenant.get())(scope, receive, send)

    async with caller(RequireKey(app, Tenants(Settings(api_keys="ada, bob")))) as http:
        ada, bob = [
            (await http.get("/", headers={"authorization": f"Bearer {key}"})).text for key in ("ada", "bob")
        ]
        assert (await http.get("/v1/cluster", headers={"x-api-key": "ada"})).text == ada != bob
        assert (await http.get("/", headers={"x-api-key": "bob", "authorization": "Bearer no"})).text == bob
        for wrong in (b"", b"eve", b"\xff"):
            reply = await http.post("/v1/messages", headers={"x-api-key": wrong})
            assert (reply.status_code, reply.json()["error"]["type"]) == (401, "authentication_error")
        assert (await http.get("/v1/models")).json()["error"]["code"] == "invalid_api_key"


@pytest.mark.anyio
async def test_a_busy_or_draining_server_is_one_to_try_again():
    async def full(scope, receive, send):
        await error_response(QueueFullError("Full."), scope)(scope, receive, send)

    async with caller(drain := Drain(full)) as http:
        for status, kind in ((429, "rate_limit_error"), (503, "overloaded_error")):
            reply = await http.post("/v1/messages")
            assert (reply.status_code, reply.json()["error"]["type"]) == (status, kind)
            assert reply.headers["retry-after"]
            drain.is_draining = True
