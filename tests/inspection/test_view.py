"""`recaffe view`, in headless Chromium. Screenshots are left in each test's folder."""

import base64
import io
import itertools
import re
import shutil

import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import sync_playwright

from benchmarks import nets
from recaffe.backends.base import Timing
from recaffe.formats.caffe.schema import pb
from recaffe.graph.tensor import Origin
from recaffe.inspection.page import render
from recaffe.inspection.survey import Survey
from recaffe.net.net import Net
from tests.detection.models import write_cfg, write_weights
from tests.support.commands import run
from tests.support.layers import input_text, layer_text

OFFLINE = (
    "--disable-background-networking --disable-component-update --disable-sync --disable-quic "
    "--disable-gpu --no-first-run"
)
CONV = "convolution_param { num_output: 4 kernel_size: 3 }"
SMALL = (
    input_text({"data": (2, 3, 8, 8)})
    + layer_text("Convolution", ["data"], ["x"], CONV, "conv1")
    + layer_text("BatchNorm", ["x"], ["x"], name="norm")
    + layer_text("ReLU", ["x"], ["x"], name="relu")
    + layer_text("Pooling", ["x"], ["y"], "pooling_param { kernel_size: 2 stride: 2 }", "pool")
    + layer_text("Convolution", ["y"], ["z"], CONV, "conv2")
)


@pytest.fixture(scope="module")
def browser(require):
    program = shutil.which("chromium") or shutil.which("google-chrome")
    require(program, "no Chromium: install Debian's chromium")
    with sync_playwright() as playwright:
        arguments = [*OFFLINE.split(), "--host-resolver-rules=MAP * ~NOTFOUND"]
        yield playwright.chromium.launch(executable_path=program, args=arguments)


@pytest.fixture
def view(browser, tmp_path, monkeypatch):
    """Opens the page of a definition. Any error, or request for another file, fails the test."""
    monkeypatch.chdir(tmp_path)
    page = browser.new_page(viewport={"width": 1400, "height": 900}, offline=True)
    address, faults = (tmp_path / "net.html").as_uri(), []
    page.on("pageerror", faults.append)
    page.on("console", faults.append)
    page.on("request", lambda r: r.url.startswith((address, "data:")) or faults.append(r.url))

    def view(text, *flags):
        (tmp_path / "net.prototxt").write_text(text, "utf-8")
        run("recaffe", "view", "net.prototxt", *flags)
        page.goto(address)
        return page

    yield view
    page.screenshot(path=tmp_path / "page.png")
    page.close()
    assert not faults


def layer(page, name):
    return page.locator(".layer").filter(has=page.get_by_text(name, exact=True))


def boxes(page, selector):
    corners = (
        "e => { const r = e.getBoundingClientRect(); return [r.left, r.top, r.right, r.bottom] }"
    )
    return np.array(page.eval_on_selector_all(selector, f"all => all.map({corners})"))


def inside(inner, outer):
    return (inner[..., :2] >= outer[..., :2]).all() and (inner[..., 2:] <= outer[..., 2:]).all()


def resnet101():
    layers, x, widths = [input_text({"data": (1, 3, 224, 224)})], "pool1", (64, 128, 256, 512)

    def unit(bottom, name, outputs, kernel, stride=1, relu=True):
        window = f"num_output: {outputs} kernel_size: {kernel} pad: {kernel // 2} stride: {stride}"
        settings = f"convolution_param {{ {window} bias_term: false }}"
        layers.append(layer_text("Convolution", [bottom], [name], settings, name))
        for kind in ("BatchNorm", "Scale", "ReLU")[: 2 + relu]:
            layers.append(layer_text(kind, [name], [name], name=f"{name}_{kind.lower()}"))
        return name

    pool = "pooling_param { kernel_size: 3 stride: 2 }"
    stem = unit("data", "conv1", 64, 7, 2)
    layers.append(layer_text("Pooling", [stem], [x], pool, x))
    for stage, (width, count) in enumerate(zip(widths, (3, 4, 23, 3), strict=True), 2):
        for block in range(count):
            name, stride = f"res{stage}b{block}", 2 if stage > 2 and not block else 1
            short = x if block else unit(x, f"{name}_branch1", 4 * width, 1, stride, relu=False)
            y = unit(unit(x, f"{name}_branch2a", width, 1, stride), f"{name}_branch2b", width, 3)
            y, x = unit(y, f"{name}_branch2c", 4 * width, 1, relu=False), name
            layers.append(layer_text("Eltwise", [short, y], [x], name=x))
            layers.append(layer_text("ReLU", [x], [x], name=f"{x}_relu"))
    return "".join(layers)


def test_a_click_shows_a_layers_shapes_settings_and_fused_group(view):
    page = view(SMALL)
    assert page.locator(".card").count() == 4
    assert page.locator(".arrow").count() == 3
    assert page.locator(".fused").count() == 2
    layer(page, "conv1").click()
    shown = " ".join(page.text_content("#details").split())
    for fact in (
        "data2×3×8×8",
        "x2×4×6×6",
        "Parameters112",
        "Fused withnormrelu",
        "kernel_size: 3",
    ):
        assert fact in shown
    page.click("#details >> text=relu")
    assert page.inner_text("h2") == "relu"
    page.keyboard.press("Escape")
    assert page.inner_text("h2") == "net"


def test_dragging_scrolling_and_zooming(view):
    page = view(SMALL)
    start = boxes(page, ".frame")[1]
    page.mouse.move(200, 600)
    page.mouse.down()
    page.mouse.move(260, 640, steps=3)
    page.mouse.up()
    assert np.allclose(boxes(page, ".frame")[1] - start, [60, 40, 60, 40], atol=0.5)
    page.mouse.wheel(0, 40)
    page.wait_for_function("() => view.y > -30")
    assert np.allclose(boxes(page, ".frame")[1] - start, [60, 0, 60, 0], atol=0.5)

    corner = np.round(boxes(page, ".frame")[1, :2])
    page.mouse.move(*corner)
    page.keyboard.down("Control")
    page.mouse.wheel(0, -100)
    page.wait_for_function("() => view.scale > 1.2")
    zoomed = boxes(page, ".frame")[1]
    assert np.allclose(zoomed[:2], corner, atol=1)
    assert zoomed[2] - zoomed[0] > 1.2 * (start[2] - start[0])


def test_searching_steps_through_the_matches(view):
    page = view(SMALL)
    page.keyboard.press("/")
    page.keyboard.type("CONV")
    assert page.locator(".layer.match").count() == 2
    assert (page.inner_text("#matches"), page.inner_text("h2")) == ("1 of 2", "conv1")
    page.keyboard.press("Enter")
    assert (page.inner_text("#matches"), page.inner_text("h2")) == ("2 of 2", "conv2")
    page.fill("#search", "(.*")
    assert page.inner_text("#matches") == "No match"


@pytest.mark.parametrize("name", ["googlenet", "resnet101"])
def test_large_nets_stay_readable(view, name):
    text = resnet101() if name == "resnet101" else nets.definition(name, train=True)
    page = view(text)
    (canvas,), frames = boxes(page, "#canvas"), boxes(page, ".frame")
    names, captions = boxes(page, ".name"), boxes(page, ".caption")
    assert len(names) >= text.count("layer {") > 100
    assert inside(frames[0], canvas)
    assert (names[:, 3] - names[:, 1]).min() >= 10
    assert (names[:, 2] < captions[:, 0]).all()
    assert "…" not in page.text_content("#cards")
    for a, b in itertools.combinations(frames, 2):
        assert (a[2:] <= b[:2]).any() or (b[2:] <= a[:2]).any()

    page.click("#fit")
    assert inside(boxes(page, ".frame"), canvas)
    page.fill("#search", page.locator(".name").last.text_content())
    (found,) = boxes(page, ".layer.selected")
    assert inside(found, canvas)
    assert found[3] - found[1] >= 15
    page.click("#map", position={"x": 30, "y": 8})
    assert not inside(boxes(page, ".layer.selected")[0], canvas)


def test_names_like_markup_stay_text(view):
    names = [
        "</script><script>alert(1)</script>",
        "<img src=x onerror=alert(1)>",
        "<!--$data 层&lt;",
    ]
    text = f'name: "{names[0]}"' + input_text({names[2]: (1, 3)})
    text += layer_text("ReLU", names[2:], names[1:2], f'param {{ name: "{names[1]}" }}', names[0])
    text += layer_text(names[1], names[1:2], ["y"], name=names[1])
    page = view(text)
    assert page.title() == page.inner_text("h1") == names[0]
    assert f"there is no layer type {names[1]!r}" in page.inner_text("#details")
    for index, name in enumerate([names[2], *names[:2]]):
        page.click(f"[data-index='{index}']")
        assert page.inner_text("h2") == name
        assert (page.locator("script").count(), page.locator("img").count()) == (2, 0)


def test_a_broken_net_is_drawn_with_its_error(view):
    page = view(SMALL.replace("kernel_size: 2", "kernel_size: 20"))
    assert page.locator(".layer").count() == 6
    page.click("#details >> text=Show")
    assert page.inner_text("h2") == page.text_content(".layer.error .name") == "pool"
    assert "does not fit" in page.inner_text("#details")


def test_times_and_first_filters(view, tmp_path):
    assert view(SMALL).locator("img, .time").count() == 0
    net = Net("net.prototxt", pb.TEST, device="reference")
    net.layers[1].weights[0].data[1, 0] = 2
    net.save_weights(tmp_path / "weights")
    page = view(SMALL, "weights", "--time", "--iterations", 1, "--device", "cpu")
    assert "ms on cpu" in page.inner_text("#details")
    assert page.locator(".time").count() >= 3
    assert "…" not in page.text_content("#cards")
    data = base64.b64decode(page.get_attribute("img", "src").partition(",")[2])
    pixels = np.asarray(Image.open(io.BytesIO(data)))
    # Four tiles. The second filter answers to the first channel, which is blue.
    assert pixels.shape == (7, 7, 4)
    assert (pixels[0, 0].tolist(), pixels[0, 4].tolist()) == (
        [128] * 3 + [255],
        [128, 128, 255, 255],
    )
    assert page.evaluate("document.querySelector('img').naturalWidth") == 7


def test_the_definition_is_never_overwritten(tmp_path):
    path = tmp_path / "net.prototxt"
    path.write_text(SMALL)
    run("recaffe", "view", path, "--output", path, status=1)
    assert path.read_text() == SMALL


def filters_shown(page):
    return page.locator("#details img").count()


def test_only_filters_that_were_loaded_are_shown(view, tmp_path):
    view(SMALL)
    Net("net.prototxt", pb.TEST, device="reference").save_weights(tmp_path / "weights")
    assert filters_shown(view(SMALL, "weights"))
    assert not filters_shown(view(SMALL.replace('"conv1"', '"renamed"'), "weights"))
    # The file's conv2 does not fit, so nothing of it is loaded.
    wider = SMALL.removesuffix("kernel_size: 3 } }\n") + "kernel_size: 1 } }"
    assert not filters_shown(view(wider, "weights"))


def test_darknets_filters_are_red_first(tmp_path):
    cfg = write_cfg(tmp_path / "net.cfg", "conv filters=1 size=1")
    survey = Survey(cfg, write_weights(tmp_path / "net.weights", [0, 1, 0, 0]))
    data = re.search(r"data:image/png;base64,([^\"]+)", render(survey))[1]
    assert Image.open(io.BytesIO(base64.b64decode(data))).getpixel((0, 0)) == (255, 128, 128, 255)


def test_enter_stays_on_an_exact_name_and_no_match_shows_no_layer(view):
    page = view(SMALL.replace('"conv2"', '"conv1b"'))
    page.fill("#search", "conv1")
    for expected in ("conv1", "conv1b", "conv1"):
        page.keyboard.press("Enter")
        assert page.inner_text("h2") == expected
    page.fill("#search", "conv1c")
    assert page.inner_text("h2") == "No match"
    assert page.locator(".layer.selected, #details dl").count() == 0
    page.fill("#search", "")
    assert page.inner_text("h2") == "net"


def test_the_slowest_are_credited_with_their_own_time(view, tmp_path):
    text = SMALL.replace('"BatchNorm"', '"LRN"').replace('"conv2"', '"conv1"')
    page, survey = view(text), Survey("net.prototxt")
    keys = [entry.key for entry in survey.entries]
    # The second kernel is the LRN's, though it also adds the first convolution's bias.
    launches = [([1], 0.001, 99), ([1, 2, 3], 0.008, 0), ([5], 0.003, 99)]
    timings = [
        Timing(tuple(Origin(keys[index], "forward") for index in layers), "kernel", *cost)
        for layers, *cost in launches
    ]
    (tmp_path / "net.html").write_text(render(survey, timings, "cpu"), "utf-8")
    page.reload()
    rows = page.locator("h3:text('Slowest') + dl > div").all_inner_texts()
    assert [" ".join(row.split()) for row in rows] == [
        "norm + relu 8 ms",
        "conv1 3 ms",
        "conv1 1 ms",
    ]

    page = view(text, "--time", "--iterations", 1, "--device", "cpu")
    first, second = page.evaluate("[1, 5].map(index => net.layers[index].milliseconds)")
    assert 0 < first != second > 0


def test_the_panel_can_be_worked_through_by_keyboard(view):
    wrong = "".join(layer_text("Nothing", ["z"], [f"t{n}"], CONV, f"bad{n}") for n in range(20))
    page = view(SMALL + wrong + layer_text("ReLU", ["t0"], ["after"], name="after"))
    page.set_viewport_size({"width": 1000, "height": 260})
    start = page.evaluate("view.y")
    page.keyboard.press("d")
    page.keyboard.press("PageDown")
    page.wait_for_function("() => panel.scrollTop > 100")
    assert page.evaluate("view.y") == start
    show = page.locator("#details >> text=Show").last
    show.scroll_into_view_if_needed()
    place = page.evaluate("panel.scrollTop")
    show.click()
    assert (page.inner_text("h2"), page.evaluate("panel.scrollTop")) == ("bad19", 0)
    page.keyboard.press("Tab")
    assert page.evaluate("document.activeElement.textContent") == "‹ Whole net and 21 problems"
    page.keyboard.press("Enter")
    assert page.inner_text("h2") == "net"
    assert page.evaluate("panel.scrollTop") == pytest.approx(place, abs=1)
    page.fill("#search", "after")
    assert "Not checked, since it depends on bad0" in page.inner_text("#details")
    assert page.text_content(".layer.unchecked .name") == "after"


@pytest.mark.parametrize("width", [360, 760])
def test_a_narrow_window_breaks_no_number_and_cuts_no_name(view, width):
    name = "MobilenetV2/Expanded_Conv_16/Depthwise/BatchNorm/FusedBatchNorm_WWMM"
    text = SMALL.replace("[2, 3, 8, 8]", "[128, 3, 1024, 2048]").replace('"x"', f'"{name}"')
    page = view(text.replace('"conv1"', f'"{name}"'))
    page.set_viewport_size({"width": width, "height": 700})
    assert "…" not in page.text_content("#cards")
    broken_words = """() => [...panel.querySelectorAll("dd")].flatMap(({ firstChild: text }) =>
        [...text.data.matchAll(/[^ ]+/g)].filter(({ index, 0: word }) => {
            const range = new Range();
            range.setStart(text, index);
            range.setEnd(text, index + word.length);
            const [first, second] = range.getClientRects();
            return second || first.right > innerWidth || first.left < panel.offsetLeft;
        }).map(String))"""
    assert page.evaluate(broken_words) == []
    page.fill("#search", name)
    assert "128×4×1022×2046" in page.inner_text("#details")
    assert page.evaluate(broken_words) == []
