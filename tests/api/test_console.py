"""In headless Chromium. With CONSOLE_SCREENSHOT=docs/console.png, it renews the README's picture."""

import os
import re
import shutil
from contextlib import contextmanager

import pytest

pytestmark = pytest.mark.slow
MARKUP = '<img src=x onerror="document.title=1">'
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]


@contextmanager
def console(cluster, **options):
    from playwright.sync_api import sync_playwright

    program = shutil.which("chromium") or shutil.which("chromium-browser")
    assert program, "Install Chromium."
    with sync_playwright() as playwright:
        only_loopback = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
        browser = playwright.chromium.launch(executable_path=program, args=[*QUIET, only_loopback])
        page, urls, errors = browser.new_page(viewport={"width": 1100, "height": 640}, **options), [], []
        page.on("request", lambda request: urls.append(request.url))
        page.on("pageerror", lambda error: errors.append(error))
        page.goto(cluster.url)
        yield page
        browser.close()
    assert not errors and all(url.startswith(cluster.url) for url in urls)


@pytest.fixture
def page(cluster):
    with console(cluster) as opened:
        yield opened


def send(page, **fields):
    for name, value in fields.items():
        page.fill(f"[name={name}]", str(value))
    page.click("[name=send]")


def wait(page):
    page.wait_for_selector("[name=send]:enabled", timeout=120_000)


def test_it_shows_the_replicas_and_answers_side_by_side(page, cluster):
    ids = [each["id"] for each in cluster.client.cluster()["replicas"]]
    for _ in range(8 if "CONSOLE_SCREENSHOT" in os.environ else 1):
        send(page, n=3, max_tokens=60)
        wait(page)
    assert sorted(page.locator("#replicas td:first-child").all_inner_texts()) == sorted(ids)
    answers = page.locator("article").all()
    assert len(answers) == 3 and len({each.bounding_box()["y"] for each in answers}) == 1
    for answer in answers:
        assert re.match(rf"replica ({'|'.join(ids)}), .*first token \d+ ms", answer.inner_text(), re.S)
    assert len({each.get_attribute("style") for each in page.locator("article span").all()}) > 5
    if path := os.environ.get("CONSOLE_SCREENSHOT"):
        page.screenshot(path=path, full_page=True)


def test_markup_from_the_model_stays_text(page):
    def force(route):
        route.continue_(post_data=route.request.post_data_json | {"regex": MARKUP, "batch_size": None})

    page.route("**/v1/streams", force)
    send(page, n=1)
    wait(page)
    assert page.inner_text("article div") == MARKUP
    assert (page.locator("img").count(), page.title()) == (0, "Headrace")


def test_stop_cancels_and_a_refusal_is_shown(page):
    send(page, n=2, max_tokens=900, text="Write a very long story.")
    page.wait_for_selector("article span")
    page.click("[name=stop]")
    wait(page)
    assert page.inner_text("#answers").count("cancelled") == 2
    send(page, text="word " * 2000)
    page.wait_for_selector("#problem:has-text('the limit is 921')")
