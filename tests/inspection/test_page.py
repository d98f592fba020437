import shutil
from base64 import b64decode
from io import BytesIO

import numpy as np
import pytest
from PIL import Image

from diffpolicy.cli.main import main
from diffpolicy.data.keys import KeyInfo
from diffpolicy.inspection import page
from diffpolicy.inspection.sampling import Span
from tests.inspection.sources import Arrays, moving

MARKUP = "\"'><img src=x onerror=document.title=1><script>document.title=1<!--&amp;[bold]"
CONTROLS = "\x1b[2J\x9b\r\u202e"
FLAGS = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]


@pytest.fixture
def written(monkeypatch, tmp_path):
    """The page of a dataset with markup and control characters wherever there is text."""
    random, text = np.random.default_rng(0), MARKUP + CONTROLS
    arrays = moving(episodes=40) | {
        f"camera {text}": random.integers(256, size=(40, 100, 6, 8, 3), dtype=np.uint8),
        f"task {text}": np.full((40, 100), f"</q></script>{text}"),
    }
    arrays[f"state {text}"] = arrays.pop("state")
    arrays["action"][17, 5, 0] = np.nan
    source = Arrays(**arrays)
    source.label = lambda episode: f"{text} {episode}"
    source.format, source.problems, source.masks, source.columns = text, [text], {text: [0]}, {"action": [text] * 3}
    monkeypatch.setattr("diffpolicy.inspection.report.open_data", lambda location: source)
    assert main(["inspect", f"</title>{text}", "--html", "page.html"]) == 0
    return tmp_path / "page.html"


@pytest.fixture
def tab():
    api = pytest.importorskip("playwright.sync_api")
    program = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None)
    if not program:
        pytest.skip("there is no chromium on PATH")
    with api.sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program, args=FLAGS)
        yield browser.new_page(offline=True, bypass_csp=True)  # the escaping must hold by itself
        browser.close()


def test_the_page_works_in_a_browser_and_text_stays_text(written, tab):
    requests = []
    tab.on("request", lambda request: requests.append(request.url))
    tab.goto(written.as_uri())
    assert [url for url in requests if not url.startswith("data:")] == [written.as_uri()]
    assert tab.title().startswith(f"</title>{MARKUP}")
    assert tab.locator("script, [onerror], img:not([src^='data:'])").count() == 0
    for place in ("h1", "dd", ".problems li", "td code", ".texts q", "label", "h3", "section q", "h4", "figcaption b"):
        assert any(MARKUP + r"\x1b[2J\x9b\r\u202e" in text for text in tab.locator(place).all_inner_texts()), place
    for table in (".episodes", ".actions"):
        assert MARKUP in tab.locator(f"{table} td").first.inner_text()
    assert "excluded: action not finite" in tab.locator("tr.excluded:visible").inner_text()
    assert tab.locator(".episodes tr:visible").count() < 20
    tab.locator("summary", has_text="All 40 episodes").click()
    assert tab.locator(".more tr:visible").count() == 41

    shown = tab.locator("section:visible")
    assert shown.locator("path.fault").count() == 0
    tab.locator("label", has_text=" 17").click()  # the episode with the NaN is among those chosen
    assert " 17 " in shown.locator("h3").inner_text()
    assert shown.locator("path.fault").count() == 1
    assert shown.locator("img").evaluate_all("images => images.map(image => image.naturalWidth)") == [8] * 6
    widths = shown.locator("polyline").evaluate_all("lines => lines.map(line => line.getBoundingClientRect().width)")
    assert len(widths) == 6 and min(widths) > 200
    tab.set_viewport_size({"width": 400, "height": 800})
    assert tab.evaluate("document.documentElement.scrollWidth") <= 400


def test_control_characters_never_reach_the_terminal(capsys, written):
    output = capsys.readouterr().out
    assert f"</q></script>{MARKUP}" in output
    assert all(character.isprintable() for character in output.replace("\n", ""))


@pytest.mark.parametrize(
    ("frame", "high", "colour"),
    [
        (np.full((8, 8, 4), [255, 0, 0, 9], np.uint8), 255, (255, 0, 0)),
        (np.ones((3, 8, 8)) * np.array([0, 0.5, 1])[:, None, None], 1, (0, 128, 255)),
        (np.full((8, 8, 3), 100.0), 120, (100, 100, 100)),
        (np.full((40, 40), 1000, np.uint16), 2000, (128, 128, 128)),
    ],
)
def test_frames_keep_their_colours_however_they_are_stored(frame, high, colour):
    address = page.thumbnail(frame, KeyInfo(frame.shape, frame.dtype), 0, high)
    image = Image.open(BytesIO(b64decode(address.partition(",")[2]))).convert("RGB")
    assert image.getpixel((4, 4)) == pytest.approx(colour, abs=3)


def test_thinning_a_long_plot_keeps_a_spike():
    values = np.zeros(100_001)
    values[50_000] = 1
    plot = page.trace(Span(0, 0, len(values)), values, 0, 1, [], [])
    assert " 300,0 " in plot and len(plot) < 3000
