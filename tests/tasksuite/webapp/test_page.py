from contextlib import ExitStack
from threading import Event, Thread

import pytest

import tasksuite as ts
from tasksuite.webapp.server import create_server
from tasksuite.webapp.workspace import Workspace

pytest.importorskip("flask")
pytest.importorskip("selenium")
from selenium.webdriver import ActionChains, Keys
from selenium.webdriver.support.ui import Select, WebDriverWait

pytestmark = pytest.mark.slow

MARKUP_NAME = '<img src=x onerror="document.title=1">'
COLOURS = ["red", "green", "blue"]


class Page:
    """A browser tab on a server that the test owns."""

    def __init__(self, browser, write_image):
        self.browser = browser
        self.write_image = write_image
        self.server_stack = ExitStack()
        self.start_server(0)
        self.url = f"http://127.0.0.1:{self.server.port}/"
        browser.get(self.url)
        self.wait_until(lambda: self.get_texts("#title") == ["nearest"])

    def start_server(self, port):
        self.server = self.server_stack.enter_context(create_server("nearest", port, None, ()))
        Thread(target=self.server.serve_forever, args=(0.01,), daemon=True).start()
        self.server_stack.callback(self.server.shutdown)

    def find_all(self, selector):
        return self.browser.find_elements("css selector", selector)

    def find(self, selector):
        return self.browser.find_element("css selector", selector)

    def get_texts(self, selector):
        script = "return [...document.querySelectorAll(arguments[0])].map((element) => element.textContent)"
        return self.browser.execute_script(script, selector)

    def wait_until(self, condition):
        WebDriverWait(self.browser, 30, 0.02).until(lambda _: condition())

    def wait_for_count(self, selector, count):
        self.wait_until(lambda: len(self.find_all(selector)) == count)

    def wait_for_requests(self):
        """Return once every queued request has been answered."""
        script = "import('./page/client.js').then((client) => client.uploadImages([], null)).then(arguments[0])"
        self.browser.execute_async_script(script)

    def is_in_viewport(self, selector):
        script = "const box = arguments[0].getBoundingClientRect(); return box.top >= 0 && box.bottom <= innerHeight"
        element = self.find(selector)
        return element.is_displayed() and self.browser.execute_script(script, element)

    def draw_stroke(self, x, y):
        actions = ActionChains(self.browser, 0).move_to_element_with_offset(self.find("#pad"), -x, -y)
        actions.click_and_hold().move_by_offset(2 * x, 2 * y).release().perform()

    def double_click(self, selector, interval):
        actions = ActionChains(self.browser, 0).move_to_element(self.find(selector))
        actions.click().pause(interval).click().perform()
        self.wait_for_requests()

    def add_classes(self, names):
        for name in names:
            self.find("#name").send_keys(name, Keys.ENTER)
            self.wait_until(lambda: not self.find("#name").get_attribute("value"))

    def upload_colours(self, colours):
        paths = [self.write_image(f"{index}.png", colour) for index, colour in enumerate(colours)]
        self.find("#upload").send_keys("\n".join(map(str, paths)))


@pytest.fixture
def page(browser, write_image, tmp_path):
    opened_page = Page(browser, lambda name, colour: write_image(tmp_path / name, colour))
    with opened_page.server_stack:
        yield opened_page


def test_drawing_upload_and_camera_produce_a_predictor(page, tmp_path):
    assert page.server.socket.getsockname()[0] == "127.0.0.1"
    page.browser.execute_cdp_cmd("Browser.setDownloadBehavior", {"behavior": "allow", "downloadPath": str(tmp_path)})
    page.add_classes(["flat", MARKUP_NAME, "camera"])
    for index, stroke in enumerate([(100, 0), (0, 100), None]):
        if stroke:
            page.draw_stroke(*stroke)
        else:
            page.find("#camera").click()
        add_button = page.find_all(".add")[index]
        page.wait_until(add_button.is_enabled)
        add_button.click()
        page.wait_for_count(".examples img", index + 1)
    page.wait_until(lambda: page.get_texts("#probabilities span")[:1] == ["camera"])
    page.find("#camera").click()
    page.draw_stroke(0, 80)
    page.wait_until(lambda: page.get_texts("#probabilities span")[:1] == [MARKUP_NAME])
    assert page.get_texts("strong") == ["flat", MARKUP_NAME, "camera"]
    assert page.browser.title == "tasksuite teach"

    page.upload_colours(["black", (9, 9, 9)])
    page.wait_for_count("figure", 2)
    assert len(page.find_all("figure.next")) == 1
    assert page.get_texts("figcaption span")[0] == "camera"
    Select(page.find("figure select")).select_by_visible_text("flat")
    page.wait_for_count("figure", 1)
    assert page.get_texts("figcaption span")[0] == "flat"

    page.find("#save").click()
    page.wait_until((tmp_path / "predictor.safetensors").exists)
    urls = page.browser.execute_script("return performance.getEntriesByType('resource').map((entry) => entry.name)")
    assert urls and all(url.startswith(page.url) for url in urls)
    assert ts.predict(tmp_path / "predictor.safetensors", None, tmp_path / "1.png")[0].prediction == "flat"


# With no interval the first request is still pending. After 0.15 s the next button has moved under the pointer.
@pytest.mark.parametrize("interval", [0, 0.15])
def test_double_click_acts_once(page, interval):
    page.add_classes(COLOURS)
    page.upload_colours(COLOURS)
    page.wait_for_count("figure", 3)
    page.double_click("article .delete", interval)
    assert page.get_texts("strong") == COLOURS[1:]
    page.double_click("figure.next .delete", interval)
    assert len(page.find_all("figure")) == 2
    page.find("#camera").click()
    page.wait_until(page.find(".add").is_enabled)
    page.double_click(".add", interval)
    assert len(page.find_all(".examples img")) == 1
    assert page.get_texts("#errors li") == []


def test_undo_restores_deleted_class_with_its_examples(page):
    page.add_classes(COLOURS)
    page.draw_stroke(100, 0)
    page.find(".add").click()
    page.wait_for_count(".examples img", 1)
    page.find("article .delete").click()
    page.wait_for_count("article", 2)
    assert page.get_texts("#last-change span") == ["Deleted the class “red”."]
    page.find("#undo").click()
    page.wait_for_count("article:first-child .examples img", 1)
    assert page.get_texts("strong") == COLOURS


def test_keyboard_choice_needs_enter(page):
    page.add_classes(COLOURS)
    page.upload_colours(["blue", "red"])
    page.wait_for_count("figure", 2)
    select = page.find("figure select")
    for keys in ([Keys.DOWN, Keys.ESCAPE], ["b", Keys.TAB, Keys.TAB], [Keys.DOWN, Keys.DOWN]):
        select.send_keys(*keys)
        page.wait_for_requests()
        assert len(page.find_all("figure")) == 2
    assert page.find(".confirm").text == "Label as green"
    select.send_keys(Keys.ENTER)
    page.wait_for_count("article:nth-child(2) .examples img", 1)


def test_rename_shows_refusal_beside_input_and_then_succeeds(page):
    page.add_classes(COLOURS)
    page.find(".rename").click()
    page.browser.switch_to.active_element.send_keys("blue", Keys.ENTER)
    page.wait_until(lambda: page.find("article output").text == "There is already a class “blue”.")
    page.browser.switch_to.active_element.send_keys("bell", Keys.ENTER)
    page.wait_until(lambda: page.get_texts("strong") == ["bluebell", "green", "blue"])
    assert not page.find("article form").is_displayed()


def test_restart_replaces_state_and_thumbnails(page):
    page.add_classes(["old"])
    page.upload_colours(["red"])
    page.wait_for_count("figure", 1)
    page.server_stack.close()
    page.start_server(page.server.port)
    page.upload_colours(["blue"])
    page.wait_for_count("article", 0)
    page.wait_for_requests()
    read_pixel = """
        const [image, resolve] = arguments;
        const context = document.createElement("canvas").getContext("2d");
        image.decode().then(() => {
          context.drawImage(image, 0, 0);
          resolve([...context.getImageData(0, 0, 1, 1).data]);
        });"""
    pixels = [page.browser.execute_async_script(read_pixel, image) for image in page.find_all("figure img")]
    assert pixels == [[0, 0, 255, 255]]


def test_idle_page_reports_stop_and_restart_of_server(page):
    page.add_classes(["old"])
    page.server_stack.close()
    page.wait_until(lambda: page.is_in_viewport("#offline"))
    page.start_server(page.server.port)
    page.wait_for_count("article", 0)
    assert "was restarted" in page.find("#errors").text
    assert not page.find("#offline").is_displayed()


def test_progress_and_errors_are_visible_on_scrolled_phone_page(page, tmp_path, monkeypatch):
    may_continue = Event()
    add_images = Workspace.add_images

    def add_images_when_released(*arguments):
        may_continue.wait(30)
        return add_images(*arguments)

    monkeypatch.setattr(Workspace, "add_images", add_images_when_released)
    page.browser.set_window_size(360, 640)
    page.add_classes(COLOURS)
    page.browser.execute_script("arguments[0].scrollIntoView()", page.find("article"))
    (tmp_path / "notes.png").write_text("words")
    page.find("article input[type=file]").send_keys(str(tmp_path / "notes.png"))
    page.wait_until(lambda: page.is_in_viewport("#activity"))
    may_continue.set()
    page.wait_for_count("#errors li", 1)
    assert "notes.png is damaged" in page.find("#errors").text
    assert page.is_in_viewport("#errors")


def test_long_names_are_shown_in_full(page):
    names = ["W" * 120 + suffix for suffix in "ab"]
    page.add_classes(names)
    for file_input, colour in zip(page.find_all("article input[type=file]"), COLOURS, strict=False):
        file_input.send_keys(str(page.write_image(f"{colour}.png", colour)))
    page.upload_colours(["red"])
    page.draw_stroke(100, 0)
    page.wait_for_count("figure", 1)
    page.wait_for_count("#probabilities li", 2)
    assert page.get_texts("strong") == names
    count_overflows = """
        return [...document.querySelectorAll("html, strong, figure, figcaption span, #probabilities span")]
          .filter((element) => element.scrollWidth > element.clientWidth).length"""
    for width in (1300, 360):
        page.browser.set_window_size(width, 800)
        assert page.browser.execute_script(count_overflows) == 0
