"""Takes docs/console.png of a running `headrace serve --replicas 2`.

python -m tests.api.console_screenshot http://127.0.0.1:8000 docs/console.png
"""

import io
import sys
import time

from PIL import Image

import headrace
from tests.api.browsers import Console, open_browser

WIDTH, HEIGHT = 1280, 720
LOAD_S = 60  # the least that a chart spans


def main(url, path):
    with open_browser("chromium") as driver, headrace.Client(url) as client:
        page = Console(driver)
        page.new_tab(url)
        page.resize(WIDTH, HEIGHT)
        page.ask("Why is the sky blue?", n=3, max_tokens=45, temperature=0.7, seed=1)
        chat = driver.get_screenshot_as_png()

        page.find("#to-cluster").click()
        for second in range(0, LOAD_S, 3):
            story = {"messages": "Write a story about a water mill.", "max_tokens": 200, "ignore_eos": True}
            client.submit(**story, n=1 + second // 9 % 3)
            time.sleep(3)
        cluster = driver.get_screenshot_as_png()

    both = Image.new("RGB", (WIDTH, 2 * HEIGHT))
    for index, view in enumerate((chat, cluster)):
        both.paste(Image.open(io.BytesIO(view)), (0, index * HEIGHT))
    both.quantize(128, Image.Quantize.FASTOCTREE).save(path, optimize=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
