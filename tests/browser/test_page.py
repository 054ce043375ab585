"""The report as a person meets it. Run with scripts/test-browser."""

import json
import re
import shutil
from pathlib import Path

import h5py
import numpy as np
import pytest
from selenium.webdriver import ActionChains, Keys
from selenium.webdriver.common.by import By
from selenium.webdriver.support.select import Select

SMALL = "fixtures/faults/scenarios/small.toml"
HOSTILE = [
    "<img src=x onerror=document.title='owned'>",
    "<!--<script>",
    "{{data}} \"'&amp;",
    "__proto__",
    "=1+1 \u202eright to left",
    "long" * 100,
]


def one(browser, selector):
    return browser.find_element(By.CSS_SELECTOR, selector)


def texts(browser, selector):
    script = "return [...document.querySelectorAll(arguments[0])].map((e) => e.textContent)"
    return browser.execute_script(script, selector)


def canvas_of(browser, layer):
    index = texts(browser, "#map .label").index(layer)
    return browser.find_elements(By.CSS_SELECTOR, "#map canvas")[index]


def click_cell(browser, layer, column, columns):
    canvas = canvas_of(browser, layer)
    browser.execute_script("arguments[0].scrollIntoView({block: 'center'})", canvas)
    offset = round(((column + 0.5) / columns - 0.5) * canvas.size["width"])
    ActionChains(browser).move_to_element_with_offset(canvas, offset, 0).click().perform()


def cell_pixels(browser, layer, column, columns):
    """RGBA, without the cell's rim."""
    script = """const [canvas, column, columns] = arguments, width = canvas.width / columns;
        const pen = canvas.getContext("2d");
        return [...pen.getImageData(column * width + 4, 3, width - 8, 11).data]"""
    flat = browser.execute_script(script, canvas_of(browser, layer), column, columns)
    return np.reshape(flat, (-1, 4))


def press(browser, *keys):
    ActionChains(browser).send_keys(*keys).perform()
    return one(browser, "#place").text


def luminance(colour):
    channels = np.array([float(n) for n in re.findall(r"[\d.]+", colour)[:3]]) / 255
    linear = np.where(channels <= 0.04045, channels / 12.92, ((channels + 0.055) / 1.055) ** 2.4)
    return float(linear @ [0.2126, 0.7152, 0.0722])


def fits_the_window(browser):
    return browser.execute_script("return document.documentElement.scrollWidth <= innerWidth")


@pytest.fixture(scope="module")
def diverged(report):
    """Steps 3 and 7 evaluate, and step 9 diverges."""
    return report("diverged", SMALL, "--fault", "fixed-moving-rate,step=9")


@pytest.fixture(scope="module")
def agreed(report):
    return report("agreed", SMALL, "--steps", "120")


def test_it_opens_on_the_verdict_and_its_tensor(browser, diverged):
    browser.get(diverged)
    assert one(browser, "main > :first-child h1").text.startswith("DIVERGE at step 9 (train)")
    assert one(browser, "#place").text == "fc1.input_quant, step 9 (train)"
    assert one(browser, "#tensors [aria-pressed=true]").text.startswith("state\n✕ over tolerance")
    assert "ended after 10 of 40 steps" in one(browser, "#map-note").text
    assert browser.execute_script("return performance.getEntriesByType('resource')") == []


def test_a_click_opens_the_cells_tensor(browser, diverged):
    browser.get(diverged)
    click_cell(browser, "fc2", 5, 10)
    assert one(browser, "#place").text == "fc2, step 5 (train)"
    index = texts(browser, "#tensors .name").index("weight")
    browser.find_elements(By.CSS_SELECTOR, "#tensors button")[index].click()
    assert one(browser, "#depth").text == "Values at step 5 (train)"
    assert one(browser, ".histogram svg").get_attribute("aria-label") == "Histogram of fc2/weight"
    click_cell(browser, "fc2", 1, 10)
    assert one(browser, "#depth").text == "Values at step 0 (train)"
    assert "nearest step" in one(browser, "#tensor").text
    one(browser, "#to-finding").click()
    assert one(browser, "#place").text == "fc1.input_quant, step 9 (train)"


def test_what_was_not_stored_or_not_run_is_not_painted(browser, diverged):
    browser.get(diverged)
    assert cell_pixels(browser, "fc2", 2, 10)[:, 3].all()
    assert not cell_pixels(browser, "relu", 2, 10).any()
    assert not cell_pixels(browser, "fc2", 3, 10).any()
    click_cell(browser, "fc2", 3, 10)
    standings = dict(
        zip(*(texts(browser, f"#tensors .{c}") for c in ("name", "standing")), strict=True)
    )
    assert (standings["bias.grad"], standings["output"]) == ("not run", "not stored")


def test_the_keyboard_reaches_every_cell_and_tensor(browser, diverged):
    browser.get(diverged)
    for _ in range(12):
        if browser.switch_to.active_element.get_attribute("id") != "map":
            press(browser, Keys.TAB)
    assert press(browser, Keys.LEFT, Keys.LEFT) == "fc1.input_quant, step 7 (eval)"
    assert press(browser, Keys.DOWN, Keys.DOWN, Keys.HOME) == "fc1, step 0 (train)"
    assert press(browser, Keys.UP, Keys.END, Keys.RIGHT) == "fc1.weight_quant, step 9 (train)"
    assert press(browser, "f", Keys.ENTER, Keys.DOWN) == "fc1.input_quant, step 9 (train)"
    assert browser.switch_to.active_element.text.startswith("accum")
    press(browser, Keys.ESCAPE)
    assert browser.switch_to.active_element.get_attribute("id") == "map"


def test_zoom_and_filter(browser, agreed):
    browser.get(agreed)
    assert one(browser, "h1").text.startswith("AGREE over 120 steps")
    click_cell(browser, "bn", 60, 120)
    one(browser, "#zoom").click()
    click_cell(browser, "bn", 0, 40)
    assert press(browser, Keys.LEFT) == "bn, step 39 (eval)"
    one(browser, "#filter").send_keys("FC3")
    assert texts(browser, "#map .row:not([hidden])") == [
        "fc3.input_quant",
        "fc3.weight_quant",
        "fc3",
    ]


def test_curves_show_both_sides(browser, diverged):
    browser.get(diverged)
    names = ["loss/output", *(f"fc1.input_quant/{name}" for name in ("state", "accum", "scale"))]
    assert texts(browser, "#curves figcaption .name") == names
    eager, static = (
        one(browser, f"#curves figure:nth-child(2) > svg > path.side{side}:not(.dot)")
        for side in (0, 1)
    )
    points = [path.get_attribute("d").split("L") for path in (eager, static)]
    assert len(points[0]) == 10 and points[0][:9] == points[1][:9] and points[0] != points[1]
    assert static.value_of_css_property("stroke-dasharray") != "none"
    Select(one(browser, "#curve-layer")).select_by_visible_text("bn")
    assert "bn/running_var" in texts(browser, "#curves figcaption .name")


def test_the_graph_shows_the_path(browser, report, diverged):
    browser.get(diverged)
    assert texts(browser, ".node.origin .name") == ["fc1.input_quant"]
    reached = set(texts(browser, ".node.reached .name"))
    assert {"fc1", "add", "loss"} <= reached and not {"conv", "fc2.weight_quant"} & reached
    one(browser, ".node.reached").click()
    assert one(browser, "#place").text == "fc1, step 9 (train)"
    browser.get(report("backward", SMALL, "--fault", "dropped-gradient"))
    reached = set(texts(browser, ".node.reached .name"))
    assert "conv" in reached and "loss" not in reached


def test_the_quantizers_table_says_its_step(browser, agreed):
    browser.get(agreed)
    assert one(browser, "#quantizer-note").text.startswith("Step 118: replayed")
    last = texts(browser, "#quantizers tbody tr")
    Select(one(browser, "#quantizer-step")).select_by_index(0)
    assert one(browser, "#quantizer-note").text.startswith("Step 0: replayed")
    assert len(last) == 8 and last != texts(browser, "#quantizers tbody tr")


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_both_themes_read_without_colour(browser, diverged, scheme):
    features = [{"name": "prefers-color-scheme", "value": scheme}]
    browser.execute_cdp_cmd("Emulation.setEmulatedMedia", {"features": features})
    browser.get(diverged)

    def ground():
        return luminance(one(browser, "#verdict").value_of_css_property("background-color"))

    def contrast(a, b):
        return (max(a, b) + 0.05) / (min(a, b) + 0.05)

    assert (ground() < 0.5) == (scheme == "dark")
    for selector in ("h1", "dt", "dd", "nav a", ".note", ".failing"):
        colour = one(browser, selector).value_of_css_property("color")
        assert contrast(luminance(colour), ground()) >= 4.5, selector
    equal, over = (cell_pixels(browser, "fc1.input_quant", column, 10) for column in (8, 9))
    assert contrast(luminance(str(equal[0])), luminance(str(over[0]))) >= 3
    one(browser, "#theme").click()
    assert (ground() < 0.5) == (scheme == "light")
    assert (cell_pixels(browser, "fc1.input_quant", 8, 10) != equal).any()


def test_a_narrow_window(browser, diverged):
    browser.set_window_size(500, 900)
    browser.get(diverged)
    assert fits_the_window(browser)
    click_cell(browser, "fc2", 5, 10)
    assert one(browser, "#place").text == "fc2, step 5 (train)"


def assert_names_stay_text(browser, names):
    assert set(names) <= set(texts(browser, "#map .label"))
    for name in names:
        canvas_of(browser, name).click()
        assert texts(browser, "#place .name") == [name]
        assert fits_the_window(browser)
    assert browser.title != "owned" and not browser.find_elements(By.TAG_NAME, "img")


def test_a_models_names_stay_text(browser, report, tmp_path):
    layers = ", ".join(
        f'{{ name = {json.dumps(name)}, op = "linear", out_features = 2 }}' for name in HOSTILE
    )
    (tmp_path / "s.toml").write_text(f"""
        model.layers = [{layers}]
        quantize = [{{ input = {{ kind = "paddle.moving_average_abs_max", rate = 0.5 }} }}]
        data = {{ kind = "generated", shape = [2], classes = 2 }}
    """)
    browser.get(report("<b>folder", tmp_path / "s.toml", "--fault", "fixed-moving-rate"))
    assert one(browser, "h1").text.endswith(f"layer {HOSTILE[0]}.input_quant")
    assert one(browser, "header .name").text.endswith("<b>folder")
    assert_names_stay_text(browser, HOSTILE)


def test_dumps_with_no_graph_odd_names_and_odd_values(browser, report, tmp_path):
    names = ["</script><img src=x>", *HOSTILE]
    for side, value in (("<i>mine", 1.0), ("theirs", np.nan)):
        with h5py.File(tmp_path / f"{side}.h5", "w") as file:
            for step in range(3):
                file[f"{step}/loss"] = 1 / (step + 1)
                file[f"{step}/empty/x"] = np.zeros(0)
                file[f"{step}/wide/x"] = [-1e308, 1e308, np.inf]
                for name in names:
                    file[f"{step}/{name}/scale"] = [2.0, value if step == 2 else 1.0]
    browser.get(report(tmp_path))
    assert one(browser, "h1").text.startswith("DIVERGE at step 2")
    assert "share no graph" in one(browser, "#graph-note").text
    assert texts(browser, "#curves figcaption .name")[0] == "loss"
    assert texts(browser, "#tensor table:last-child td")[:3] == ["[1]", "1", "nan"]
    assert_names_stay_text(browser, [*names, "empty", "wide"])


def test_the_verdict_needs_no_script(browser, diverged):
    browser.execute_cdp_cmd("Emulation.setScriptExecutionDisabled", {"value": True})
    try:
        browser.get(diverged)
        assert "moving-rate" in one(browser, "#verdict").text
        assert not one(browser, "#map").is_displayed()
    finally:
        browser.execute_cdp_cmd("Emulation.setScriptExecutionDisabled", {"value": False})


def test_a_check_from_python_shows_its_calls_and_its_tree(browser, report, tmp_path):
    sample = Path(__file__).resolve().parents[2] / "fixtures/samples/check_v2"
    browser.get(report(shutil.copytree(sample, tmp_path / "check")))
    assert all("F.avg_pool2d(x, 3, 2" in each for each in texts(browser, "#calls mark"))
    assert len(texts(browser, "#calls mark")) == 2
    assert "aten.avg_pool2d_backward" in one(browser, "#calls tr.blamed").text
    assert texts(browser, "#tree button") == ["(model)", "conv", "down", "quant", "fc"]
    assert texts(browser, "#tree .origin button") == ["down"]
    browser.find_elements(By.CSS_SELECTOR, "#tree button")[3].click()
    assert one(browser, "#place").text == "quant, step 0 (train)"
