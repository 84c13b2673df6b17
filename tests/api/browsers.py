"""Headless Chromium and Firefox that reach only loopback, and the console as a user drives it."""

import json
import os
import shutil
import socket
from contextlib import contextmanager

from tests.serving import eventually

ENTER = "\ue007"  # WebDriver's code for the key
CHROMIUM_FLAGS = [
    "--headless",
    "--no-sandbox",  # which root cannot use
    "--disable-dev-shm-usage",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-quic",
    "--disable-breakpad",
    "--disable-features=MediaRouter",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]
FIREFOX_PREFERENCES = {
    "app.normandy.enabled": False,
    "app.update.disabledForTesting": True,
    "browser.region.network.url": "",
    "browser.safebrowsing.downloads.enabled": False,
    "browser.safebrowsing.malware.enabled": False,
    "browser.safebrowsing.phishing.enabled": False,
    "datareporting.healthreport.uploadEnabled": False,
    "datareporting.policy.dataSubmissionEnabled": False,
    "dom.push.connection.enabled": False,
    "extensions.update.enabled": False,
    "media.gmp-manager.updateEnabled": False,
    "network.captive-portal-service.enabled": False,
    "network.connectivity-service.enabled": False,
    "network.dns.disabled": True,
    "network.trr.mode": 5,
    "toolkit.telemetry.enabled": False,
    # Whatever is left goes to a proxy that refuses it. Loopback never uses a proxy.
    "network.proxy.type": 1,
    "network.proxy.http": "127.0.0.1",
    "network.proxy.ssl": "127.0.0.1",
    "network.proxy.allow_bypass": False,
    "network.proxy.failover_direct": False,
}


def _program(*names):
    path = next(filter(None, map(shutil.which, names)), None)
    assert path, f"Put {names[0]} on PATH."
    return path


@contextmanager
def open_browser(name):
    from selenium import webdriver

    os.environ.update(SE_OFFLINE="true", SE_AVOID_STATS="true")
    with socket.socket() as refusing:
        refusing.bind(("127.0.0.1", 0))
        if name == "chromium":
            options, start = webdriver.ChromeOptions(), webdriver.Chrome
            service = webdriver.ChromeService(_program("chromedriver"))
            options.binary_location = _program("chromium", "chromium-browser")
            for flag in CHROMIUM_FLAGS:
                options.add_argument(flag)
        else:
            options, start = webdriver.FirefoxOptions(), webdriver.Firefox
            service = webdriver.FirefoxService(_program("geckodriver"))
            options.binary_location = _program("firefox-esr", "firefox")
            options.add_argument("-headless")
            ports = {f"network.proxy.{kind}_port": refusing.getsockname()[1] for kind in ("http", "ssl")}
            for preference, value in (FIREFOX_PREFERENCES | ports).items():
                options.set_preference(preference, value)
        options.accept_insecure_certs = options.enable_bidi = True
        options.unhandled_prompt_behavior = "ignore"
        with start(options=options, service=service) as driver:
            yield driver


class Console:
    """The driver's present tab. Elements are named by CSS selectors."""

    def __init__(self, driver):
        self.driver, self.run = driver, driver.execute_script

    def all(self, selector):
        return self.driver.find_elements("css selector", selector)

    def find(self, selector):
        """Waits until it is shown."""
        script = "return [...document.querySelectorAll(arguments[0])].find(each => each.checkVisibility())"
        return eventually(lambda: self.run(script, selector))

    def texts(self, selector):
        """Of those that are shown."""
        shown = "[...document.querySelectorAll(arguments[0])].filter(each => each.checkVisibility())"
        return self.run(f"return {shown}.map(each => each.textContent)", selector)

    def wait_for(self, selector, text, timeout=60):
        try:
            eventually(lambda: any(text in each for each in self.texts(selector)), timeout)
        except AssertionError:
            raise AssertionError(f"{selector} never had {text!r}: {self.texts(selector)}") from None

    def has_focus(self, selector):
        return self.run("return document.activeElement.matches(arguments[0])", selector)

    def resize(self, width, height):
        size = {"width": width, "height": height}
        self.driver.browsing_context.set_viewport(context=self.driver.current_window_handle, viewport=size)

    def new_tab(self, url):
        self.driver.switch_to.new_window("tab")
        self.resize(1200, 800)
        self.driver.get(url)

    def reload(self):
        self.driver.refresh()
        self.find("#views")

    def sign_in(self, key, remember=False):
        self.find("#key").clear()
        if remember:
            self.find("#remember").click()
        self.find("#key").send_keys(key + ENTER)

    def set(self, **settings):
        script = """
            const input = document.forms.settings[arguments[0]];
            input.value = arguments[1];
            input.dispatchEvent(new Event("input", {bubbles: true}));
        """
        for name, value in settings.items():
            self.run(script, name, json.dumps(value) if isinstance(value, dict) else str(value))

    def send(self, text, **settings):
        self.set(**settings)
        self.find("#message").send_keys(text + ENTER)

    def ask(self, text, **settings):
        """The texts of its answers, once they have ended."""
        num_turns = len(self.all(".turn"))
        self.send(text, **settings)
        eventually(lambda: len(self.all(".turn")) > num_turns)
        return self.await_answers()

    def await_answers(self):
        self.find(".turn:last-child .retry")
        return self.texts(".turn:last-child .text")
