"""The console in Chromium and Firefox, behind a TLS proxy with a path prefix. All share one cluster."""

import json
import os
import re
import signal

import pytest
import redis

from benchmarks.toy_model import save_byte_model
from headrace.deploy.cluster import run_cluster
from headrace.settings import Settings
from tests.adapters import save_adapter
from tests.api.browsers import ENTER, Console, open_browser
from tests.api.proxy import PREFIX, run_proxy
from tests.serving import eventually, is_idle, user

pytestmark = pytest.mark.slow

KEY, OTHER_KEY = "first-key", "second-key"
MARKUP = '<img src=x onerror="document.title=1">'
TEMPLATE = (
    "{% for m in messages %}[{{ m.role }}]{{ m.content }}\n{% endfor %}"
    "[assistant]<think>{% if not enable_thinking %}</think>{% endif %}"
)
LETTERS = {"regex": "[a-z ]{2000}"}  # so that a random model writes whole characters until its limit
PACED = {"extra": LETTERS | {"min_token_interval_ms": 100}, "max_tokens": 60}
ENDLESS = {"extra": LETTERS | {"min_token_interval_ms": 200}, "max_tokens": 1500}


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    """Two replicas of a random model, with an adapter whose name is markup."""
    folder = tmp_path_factory.mktemp("console")
    model = save_byte_model(folder / "model")
    (model / "chat_template.jinja").write_text(TEMPLATE)
    save_adapter(model, folder / "adapter")
    settings = Settings(
        model=str(model),
        served_model_name="bytes",
        lora_modules={MARKUP: str(folder / "adapter")},
        reasoning_parser="qwen3",
        api_key=KEY,
        api_keys=[OTHER_KEY],
        replicas=2,
        max_num_seqs=4,
        port=0,
    )
    with run_cluster(settings) as running:
        yield running


@pytest.fixture(scope="module", params=["chromium", "firefox"])
def browser(request):
    with open_browser(request.param) as driver:
        driver.errors = []
        driver.script.add_javascript_error_handler(driver.errors.append)
        yield driver


@pytest.fixture
def proxy(served, tmp_path):
    """Its port makes a new origin, so each test starts with empty storage."""
    with run_proxy(served.url, tmp_path) as running:
        yield running
        running.faults.clear()


@pytest.fixture
def visitor(browser, proxy, served):
    """At the sign-in form, by an address with no trailing slash."""
    first, console = browser.current_window_handle, Console(browser)
    browser.errors.clear()
    console.new_tab(proxy.url)
    yield console
    for tab in set(browser.window_handles) - {first}:
        browser.switch_to.window(tab)
        browser.close()
    browser.switch_to.window(first)
    for submission in proxy.submissions:
        for stream_id in submission["streams"]:
            proxy.upstream.delete(f"/v1/streams/{stream_id}", headers={"x-api-key": KEY})
    assert not browser.errors and not proxy.strays


@pytest.fixture
def page(visitor):
    visitor.sign_in(KEY, remember=True)
    visitor.wait_for("#health", "2 replicas serving")
    return visitor


def results(proxy):
    """What the server has of the last submission's streams."""
    paths = [f"/v1/streams/{stream_id}" for stream_id in proxy.submissions[-1]["streams"]]
    return [proxy.upstream.get(path, headers={"x-api-key": KEY}).json() for path in paths]


def await_tokens(page):
    page.find(".turn:last-child .text span:nth-child(3)")


# Conversations


def test_a_conversation_goes_on_from_the_chosen_answer(page, proxy, served):
    sampling = {"seed": 7, "temperature": 0.9, "top_p": 0.95, "top_k": 40, "max_tokens": 20}
    answers = page.ask("Hello", system="Be brief.", n=3, extra=LETTERS, **sampling)
    start = [{"role": "system", "content": "Be brief."}, *user("Hello")]
    assert answers[0] == served.client.chat(start, **sampling, **LETTERS).text
    assert len(set(answers)) == 3 and len({each.rect["y"] for each in page.all("article")}) == 1
    assert page.texts(".status") == ["Cut off at the token limit"] * 3
    assert [each.split()[-2:] for each in page.texts(".figures")] == [["seed", seed] for seed in "789"]
    assert len({each.value_of_css_property("background-color") for each in page.all(".text span")}) > 1

    page.all("article input")[1].click()
    page.ask("And then?", n=1)
    reply = {"role": "assistant", "content": answers[1]}
    assert proxy.submissions[-1]["messages"] == [*start, reply, *user("And then?")]
    shown = page.texts("article")
    page.reload()
    assert page.texts("article") == shown and page.find("[name=seed]").get_property("value") == "7"

    page.find("#new").click()
    page.ask("Another", system="")
    assert proxy.submissions[-1]["messages"] == user("Another")
    assert page.texts("#conversations a") == ["Another", "Hello"]
    page.all("#conversations a")[1].click()
    eventually(lambda: page.texts("article") == shown)
    assert page.find("[name=system]").get_property("value") == "Be brief."


def test_the_chosen_model_answers_and_markup_stays_text(page, proxy):
    assert page.ask(MARKUP, model=MARKUP, extra={"regex": MARKUP.replace(".", r"\.")}) == [MARKUP]
    assert proxy.submissions[-1]["model"] == MARKUP and page.texts(".status") == ["Finished"]
    page.find("#to-cluster").click()
    page.wait_for("#models td", MARKUP)
    assert not page.all("img") and page.driver.title == "Headrace"


def test_reasoning_and_tool_calls_are_shown_and_sent_back(page, proxy):
    assert page.ask("Think", reasoning_effort="low", max_tokens=30, seed=1) == [""]
    assert page.texts(".reasoning div") == [results(proxy)[0]["reasoning"]] != [""]

    city = {"type": "object", "properties": {"city": {"enum": ["Oslo"]}}, "required": ["city"]}
    tools = [{"type": "function", "function": {"name": "weather", "parameters": city}}]
    forced = {"tools": tools, "tool_choice": {"type": "function", "function": {"name": "weather"}}}
    page.ask("Rain?", reasoning_effort="", max_tokens=200, extra=forced)
    assert [re.sub(r"\s", "", each) for each in page.texts(".calls")] == ['weather({"city":"Oslo"})']
    assert page.texts(".status")[-1] == "Called a tool" and "result of weather" in page.texts("#hint")[0]
    page.ask("Sleet", max_tokens=3, extra={"tools": tools})
    _, called, result = proxy.submissions[-1]["messages"]
    assert result == {"role": "tool", "tool_call_id": called["tool_calls"][0]["id"], "content": "Sleet"}


def test_a_refused_message_names_the_cause_and_spoils_nothing(page, proxy):
    page.send("Hi", extra="{")
    assert page.has_focus("[name=extra]") and not page.all(".turn")
    page.ask("", extra={"no_such_field": 1})
    page.wait_for(".status.error", "no_such_field")
    page.ask("Next", extra=LETTERS, max_tokens=3)
    assert proxy.submissions[-1]["messages"] == user("Next")
    page.find(".turn:last-child .retry").click()
    eventually(lambda: len(proxy.submissions) == 2)
    assert proxy.submissions[-1]["messages"] == user("Next") and page.texts(".question") == ["Hi", "Next"]


# Resuming and stopping


def test_an_answer_outlives_failed_polls_and_a_reload(page, proxy):
    page.send("Hi", **PACED)
    await_tokens(page)
    proxy.faults["POST /v1/events"] = "refuse"
    page.wait_for(".status", "A proxy cannot reach the server (HTTP 502). Trying again")
    before = page.texts(".text")
    page.reload()
    assert page.texts(".text") == before and "Bad Gateway" not in page.texts("body")[0]
    proxy.faults.clear()
    assert page.await_answers() == [results(proxy)[0]["text"]] and len(proxy.submissions) == 1


def test_a_reload_during_the_submission_finds_the_same_streams(page, proxy):
    proxy.faults["POST /v1/streams"] = "lose_reply"
    page.send("Hi", max_tokens=10, extra=LETTERS)
    eventually(lambda: proxy.submissions)
    page.reload()
    proxy.faults.clear()
    assert page.await_answers() == [results(proxy)[0]["text"]]
    assert len({each["streams"][0] for each in proxy.submissions}) == 1 < len(proxy.submissions)


def test_an_answer_that_expired_before_the_reload_keeps_its_start(page, proxy, served):
    page.send("Hi", **PACED)
    await_tokens(page)
    proxy.faults["POST /v1/events"] = "refuse"
    eventually(lambda: results(proxy)[0]["finish_reason"])
    whole = results(proxy)[0]
    with redis.Redis(unix_socket_path=str(served.redis_socket)) as database:
        database.delete(*database.keys(f"*{whole['id']}*"))
    page.reload()
    proxy.faults.clear()
    (start,) = page.await_answers()
    assert start and whole["text"].startswith(start) and "expired" in page.texts(".status")[0]


def test_stop_stops_that_answer_alone_and_keeps_the_focus(page, proxy):
    page.send("Hi", n=3, **ENDLESS)
    await_tokens(page)
    assert page.has_focus("#message")
    page.all(".stop")[1].send_keys(ENTER)
    page.wait_for(".status", "Stopped")
    assert [each["finish_reason"] for each in results(proxy)] == [None, "cancelled", None]
    assert page.has_focus("article:nth-child(2)")
    page.find("#stop-all").send_keys(ENTER)
    eventually(lambda: page.texts(".status") == ["Stopped"] * 3)
    assert page.has_focus("#message")


@pytest.mark.parametrize("fault", ["hold_reply", "lose_reply"])
def test_stop_works_before_the_submission_has_returned(page, proxy, fault):
    proxy.faults["POST /v1/streams"] = fault
    page.send("Hi", n=2, **ENDLESS)
    eventually(lambda: proxy.submissions)
    page.find(".stop").click()
    page.wait_for(".status", "Stopping")
    proxy.faults.clear()
    page.wait_for(".status", "Stopped")
    assert [each["finish_reason"] for each in results(proxy)] == ["cancelled", None]
    assert len({each["streams"][0] for each in proxy.submissions}) == 1


def test_stop_works_after_a_failure_and_across_a_reload(page, proxy):
    page.send("Hi", **ENDLESS)
    await_tokens(page)
    proxy.faults.update({"POST /v1/events": "refuse", "DELETE": "refuse"})
    page.wait_for(".status", "Trying again")
    page.find(".stop").click()
    page.reload()
    page.wait_for(".status", "Stopping as soon as the server answers")
    del proxy.faults["DELETE"]
    eventually(lambda: results(proxy)[0]["finish_reason"] == "cancelled")


# Storage


def test_tabs_share_conversations(page, proxy):
    page.send("One", **ENDLESS)
    await_tokens(page)
    first = page.driver.current_window_handle
    page.new_tab(page.driver.current_url)
    page.find(".stop").click()
    page.wait_for(".status", "Stopped")
    stopped = results(proxy)[0]["text"]
    page.send("Two", **ENDLESS)
    await_tokens(page)
    second = page.driver.current_window_handle

    page.driver.switch_to.window(first)
    await_tokens(page)
    assert page.texts(".question") == ["One", "Two"] and page.texts(".text")[0] == stopped
    page.find("#conversations button").click()
    page.driver.switch_to.alert.accept()
    eventually(lambda: results(proxy)[0]["finish_reason"] == "cancelled")
    page.driver.switch_to.window(second)
    eventually(lambda: not page.all(".turn"))
    page.reload()
    assert not page.all("#conversations a")


def test_damaged_and_newer_conversations_are_left_alone(page):
    page.ask("Kept", max_tokens=3)
    (name,) = page.run("return Object.keys(localStorage).filter(name => name.includes('conversation'))")
    good = json.loads(page.run("return localStorage[arguments[0]]", name))
    assert good["v"] == 1
    changes = [{"v": 2}, {"turns": [None]}, {"turns": [good["turns"][0] | {"chosen": 5}]}]
    bad = [json.dumps(good | each | {"id": f"{good['id']}{index}"}) for index, each in enumerate(changes)]
    items = {f"{name}{index}": text for index, text in enumerate([*bad, '{"v": 1, "tur', "null"])}
    page.run("Object.assign(localStorage, arguments[0])", items)
    page.reload()
    page.wait_for("#unreadable", "5 stored conversations cannot be read")
    page.ask("More")
    assert page.texts("#conversations a") == ["Kept"]
    assert items.items() < page.run("return {...localStorage}").items()
    page.find("#delete-unreadable").click()
    assert items.keys().isdisjoint(page.run("return Object.keys(localStorage)"))


def test_full_storage_is_reported_and_deleting_makes_room(page):
    page.ask("Old", max_tokens=200, extra=LETTERS)
    page.run("""
        for (let size = 1 << 22, index = 0; size; index++) {
          try { localStorage.setItem(`filler ${index}`, "x".repeat(size)); } catch { size >>= 1; }
        }
    """)
    page.find("#new").click()
    answers = page.ask("New", max_tokens=5)
    page.wait_for("#unsaved", "storage is full")
    page.all("#conversations button")[1].click()
    page.driver.switch_to.alert.accept()
    eventually(lambda: not page.texts("#unsaved"))
    page.reload()
    assert page.texts(".text") == answers


# Keys and addresses


def test_signing_in_and_out(visitor, proxy):
    for wrong in ("wrong", "ключ"):
        visitor.sign_in(wrong)
        visitor.wait_for("#sign-in-problem", "That key is wrong.")
    assert visitor.has_focus("#key") and not visitor.texts("#main")
    visitor.sign_in(KEY)
    visitor.ask("Mine", max_tokens=3)
    visitor.reload()
    assert KEY not in visitor.run("return Object.values(localStorage)")

    first = visitor.driver.current_window_handle
    visitor.new_tab(proxy.url + "/")
    visitor.sign_in(KEY, remember=True)
    visitor.find("#sign-out").click()
    visitor.find("#key")
    visitor.driver.switch_to.window(first)
    visitor.find("#key")
    assert KEY not in visitor.run("return [localStorage, sessionStorage].flatMap(Object.values)")

    visitor.sign_in(OTHER_KEY)
    visitor.wait_for("#health", "serving")
    assert not visitor.all("#conversations a")


def test_a_key_that_is_no_longer_accepted_is_asked_for_again(page):
    page.run("localStorage.setItem(arguments[0], 'revoked')", f"headrace-key {PREFIX}/")
    page.driver.refresh()
    page.wait_for("#sign-in-problem", "no longer accepts")
    page.sign_in(KEY)
    page.wait_for("#health", "serving")


def test_a_link_from_another_site_leads_to_a_page_that_takes_the_key(visitor, served):
    """The other site is the proxy's origin, which has another scheme."""
    visitor.run("location.href = arguments[0]", served.url)
    eventually(lambda: visitor.driver.current_url.startswith(served.url))
    visitor.sign_in(KEY)
    assert len(visitor.ask("Hi", max_tokens=5, extra=LETTERS)[0]) == 5


# The cluster


def test_the_cluster_view_counts_all_that_wait_and_draws_the_load(page, proxy, served):
    page.send("A prompt that is long enough to be cached. " * 2, n=12, **ENDLESS)
    page.find("#to-cluster").click()
    eventually(lambda: proxy.submissions)
    busy = served.client.submit("Hi", n=200, max_tokens=1900, ignore_eos=True)

    def legends_and_tiles():
        legends, (_, waiting, *_) = page.texts(".key b"), page.texts(".value")
        return {"0", "–"}.isdisjoint(legends) and legends[3] == waiting

    eventually(legends_and_tiles)
    assert all(each.get_attribute("d") for each in page.all("path:not(.cursor)"))
    for stream_id in busy + proxy.submissions[-1]["streams"]:
        proxy.upstream.delete(f"/v1/streams/{stream_id}", headers={"x-api-key": KEY})
    eventually(lambda: is_idle(served.client) and page.texts(".key b")[:5] == ["0", "0", "0", "0", "–"])
    replicas = served.client.cluster()["replicas"]
    cached, read = (sum(each[name] for each in replicas) for name in ("cached_tokens", "prompt_tokens"))
    assert cached and int(page.texts(".value")[3].rstrip("%")) == pytest.approx(100 * cached / read, abs=0.5)
    assert sorted(page.texts("#replicas td:first-child")) == sorted(each["id"] for each in replicas)


def test_rates_and_quantiles_survive_a_lost_replica_and_a_new_router(page, proxy):
    def scrape(tokens, buckets, moves):
        lines = [f'vllm:generation_tokens_total{{replica="{name}"}} {n}' for name, n in tokens.items()]
        for bound, count in zip(("0.1", "0.5", "+Inf"), buckets, strict=True):
            lines.append(f'vllm:time_to_first_token_seconds_bucket{{le="{bound}",replica="a"}} {count}')
        return "\n".join([*lines, f"headrace:migrations_total {moves}"])

    scrapes = [
        scrape({"a": 100, "b": 900}, (5, 5, 5), 4),
        scrape({"a": 130}, (5, 15, 15), 6),
        scrape({"a": 0}, (0, 0, 0), 1),
        scrape({"a": 140}, (5, 15, 17), 1),
    ]
    script = """
        return import(arguments[0]).then(({Counters, total, quantile, OUTPUT_TOKENS, MOVES, FIRST_TOKEN}) => {
          const counters = new Counters();
          return arguments[1].map(text => counters.gains(text)).map(gains =>
            [total(gains, OUTPUT_TOKENS), total(gains, MOVES), quantile(gains, FIRST_TOKEN, 0.5).toFixed(2)]);
        });
    """
    found = page.run(script, f"{proxy.url}/console/metrics.js", scrapes)
    assert found == [[0, 0, "NaN"], [30, 2, "0.30"], [0, 1, "NaN"], [10, 0, "0.50"]]


def test_a_phone_shows_every_column_without_scrolling_sideways(page):
    page.resize(360, 700)
    fits = "return document.documentElement.scrollWidth <= innerWidth"
    page.ask("x" * 100, n=2, max_tokens=80, extra={"regex": "a{100}"})
    assert page.run(fits)
    page.find("#to-cluster").click()
    page.find("#replicas td")
    assert len(page.texts("#replicas td")) == 2 * len(page.all("#replicas th")) and page.run(fits)


def test_a_frozen_or_unreachable_server_is_shown(page, proxy, served):
    page.find("#to-cluster").click()
    gateway = served.client.cluster()["gateway"]["pid"]
    os.kill(gateway, signal.SIGSTOP)
    try:
        page.wait_for("#outage", "did not answer within 5 s. Nothing here has been updated since", 20)
    finally:
        os.kill(gateway, signal.SIGCONT)
    page.wait_for("#events", "answers again")

    proxy.faults[""] = "refuse"
    page.wait_for("#outage", "A proxy cannot reach the server (HTTP 502).")
    assert page.texts("#health") == ["No answer"] and page.all("#cluster.stale")
    proxy.faults = {"GET /metrics": "refuse"}
    page.wait_for("#no-metrics", "need /metrics")
    assert not page.texts("#outage") and page.driver.title == "Headrace"


def test_a_lost_replica_and_its_moved_streams_are_shown(page, proxy, served):
    page.send("Hi", **ENDLESS)
    await_tokens(page)
    home = results(proxy)[0]["replica"]
    os.kill(next(each["pid"] for each in served.client.cluster()["replicas"] if each["id"] == home), 9)
    page.wait_for(".origin", f"replica {home}, moved to ")
    page.wait_for("#health", "1 gone")
    page.find("#to-cluster").click()
    page.wait_for("#replicas tr.error", f"{home}bytesgone at")
    page.wait_for("#events", f"Replica {home} of bytes is gone")
    page.wait_for("#events", "1 stream moved")
    page.wait_for("#events", "has joined", 180)
