"""Time the teaching page, and save its screenshot for the manual: `python experiments/speed/teach.py RUN`."""

import shutil
import sys
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from threading import Thread

import numpy as np
from selenium import webdriver
from selenium.webdriver.remote.webelement import WebElement
from selenium.webdriver.support.ui import WebDriverWait

from tasksuite.webapp.server import create_server

sys.path.append(str(Path(__file__).parents[1]))
from samples import CHARACTERS, OUTPUT_DIRECTORY, render_character

CLASS_NAMES = list(CHARACTERS)[:3]
# Returns the milliseconds from using a control to the first frame after the observed element's image count changes.
LATENCY_SCRIPT = """const [controlSelector, observedSelector, resolve] = arguments;
const observed = document.querySelector(observedSelector);
const initialCount = observed.querySelectorAll("img").length;
const startTime = performance.now();
new MutationObserver((_, observer) => {
  if (observed.querySelectorAll("img").length === initialCount) return;
  observer.disconnect();
  requestAnimationFrame(() => setTimeout(() => resolve(performance.now() - startTime)));
}).observe(observed, { childList: true, subtree: true });
const control = document.querySelector(controlSelector);
if (control.options) {
  control.selectedIndex = 1;
  control.dispatchEvent(new Event("change", { bubbles: true }));
} else control.click();"""


def write_images(directory: Path, image_count: int) -> list[str]:
    """Write drawings that cycle through `CLASS_NAMES`, and return their paths."""
    generator = np.random.default_rng(0)
    paths = [str(directory / f"{index}.png") for index in range(image_count)]
    for index, path in enumerate(paths):
        render_character(CHARACTERS[CLASS_NAMES[index % len(CLASS_NAMES)]], generator).save(path)
    return paths


def start_browser() -> webdriver.Chrome:
    options = webdriver.ChromeOptions()
    for flag in ("headless=new", "no-sandbox", "disable-background-networking", "window-size=1300,790"):
        options.add_argument(f"--{flag}")
    return webdriver.Chrome(options, webdriver.ChromeService(shutil.which("chromedriver")))


def wait_for_elements(browser: webdriver.Chrome, selector: str, min_count: int = 1) -> list[WebElement]:
    WebDriverWait(browser, 120, 0.2).until(lambda _: len(browser.find_elements("css selector", selector)) >= min_count)
    return browser.find_elements("css selector", selector)


def draw_character(browser: webdriver.Chrome) -> None:
    """Draw a pi on the canvas, and wait for its prediction."""
    canvas = wait_for_elements(browser, "#pad")[0]
    actions = webdriver.ActionChains(browser, 0).move_to_element_with_offset(canvas, -80, -60)
    for dx, dy in ((160, 0), (-120, 0), (-10, 140), (10, -140), (75, 0), (10, 140)):
        actions.click_and_hold().move_by_offset(dx, dy).release()
    actions.perform()
    wait_for_elements(browser, "#probabilities li")


def create_classes(browser: webdriver.Chrome, image_paths: list[str]) -> None:
    """Create each class, with two of the six images."""
    for index, name in enumerate(CLASS_NAMES):
        wait_for_elements(browser, "#name")[0].send_keys(f"{name}\n")
        file_input = wait_for_elements(browser, "article input[type=file]", index + 1)[index]
        file_input.send_keys("\n".join(image_paths[index :: len(CLASS_NAMES)]))
        wait_for_elements(browser, ".examples img", 2 * index + 2)


def upload_unlabelled_images(browser: webdriver.Chrome, image_paths: list[str]) -> int:
    """Upload the images, and return the number of unlabelled images that the page then shows."""
    previous_count = len(browser.find_elements("css selector", "#unlabelled figure"))
    wait_for_elements(browser, "#upload")[0].send_keys("\n".join(image_paths))
    return len(wait_for_elements(browser, "#unlabelled figure", previous_count + len(image_paths)))


def print_latencies(browser: webdriver.Chrome, unlabelled_count: int) -> None:
    drawing_times = []
    correction_times = []
    for _ in range(5):
        draw_character(browser)
        drawing_times.append(browser.execute_async_script(LATENCY_SCRIPT, ".add", "#classes"))
        correction_times.append(browser.execute_async_script(LATENCY_SCRIPT, "#unlabelled select", "#unlabelled"))
    for title, times in (("a new drawing", drawing_times), ("a correction", correction_times)):
        print(f"{unlabelled_count} unlabelled images, {title}: {median(times):.0f} ms (at most {max(times):.0f})")


def main(run: str) -> None:
    with TemporaryDirectory() as directory, create_server(run, 0, None, ()) as server, start_browser() as browser:
        image_paths = write_images(Path(directory), 218)
        Thread(target=server.serve_forever, daemon=True).start()
        browser.get(f"http://127.0.0.1:{server.port}/")
        create_classes(browser, image_paths[:6])
        unlabelled_count = upload_unlabelled_images(browser, image_paths[6:18])
        draw_character(browser)
        browser.save_screenshot(OUTPUT_DIRECTORY / "teach.png")
        wait_for_elements(browser, "#clear")[0].click()
        print_latencies(browser, unlabelled_count)
        print_latencies(browser, upload_unlabelled_images(browser, image_paths[18:]))


if __name__ == "__main__":
    main(sys.argv[1])
