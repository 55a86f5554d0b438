"""The page of `meshrun report`, opened from a file in Chromium."""

import shutil
import subprocess

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.journal.test_report import MARKUP, start, write_run
from tests.support import ROOT, meshrun

pytestmark = pytest.mark.cluster
QUIET = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-quic",
    "--no-first-run",
    "--host-resolver-rules=MAP * ~NOTFOUND",
]
NAME = '<a href="x"><b>&amp; %{y} $x$'
# `calcdata` is what Plotly has decoded and drawn from.
DRAWN = "chart => chart.calcdata.map(points => [points[0].trace.name, points.map(p => [p.x, p.y])])"


@pytest.fixture(scope="module")
def browser():
    subprocess.run([ROOT / "tests/cluster/install-chromium.sh"], check=True)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"), args=QUIET)


@pytest.fixture
def opened(browser, tmp_path):
    """Opens the report of some runs, and sees to it that the page asks for nothing and complains of nothing."""
    page, file = browser.new_page(viewport={"width": 1300, "height": 900}), tmp_path / "page.html"
    requests, complaints = [], []
    page.on("request", lambda request: requests.append(request.url))
    page.on("console", lambda message: message.type == "error" and complaints.append(message.text))
    page.on("pageerror", lambda error: complaints.append(error.message))
    page.on("dialog", lambda dialog: (complaints.append(dialog.message), dialog.dismiss()))

    def opened(*args, command="report"):
        meshrun(command, *args, "--out", file)
        page.goto(file.as_uri())
        page.wait_for_selector("body[data-drawn=all]")
        return page

    yield opened
    page.close()
    assert [url for url in requests if not url.startswith(("blob:", "data:"))] == [file.as_uri()]
    assert complaints == []


def drawn(page, section):
    return dict(page.locator(f"#{section} .chart").evaluate(DRAWN))


def hover(page, selector):
    page.locator(selector).scroll_into_view_if_needed()
    page.locator(selector).hover(force=True)  # Plotly's layer for the mouse lies over the points.


def test_the_charts_show_the_runs(opened, tmp_path):
    events = [
        start(planned_step_seconds=1),
        {"event": "fault", "error": "Lost."},
        start(20, planned_step_seconds=1),
    ]
    columns = {
        "elapsed_seconds": [25, 45, 90, 110],
        "cost_usd": [1, 2, 3, 4],
        "eval_loss": [None, 3.5, None, 1.5],
    }
    a = write_run(tmp_path / "a", events=events, ledger={"steps": 80, "downtime": 20}, **columns)
    b = write_run(tmp_path / "b", [5, 4], config={"optimizer": {"lr": 0.5}}, eval_loss=[4.5, 3.75])
    page = opened(a, b, "--loss", 2)

    assert drawn(page, "loss") == {
        "a": [[10, 4], [20, 3], [30, 2], [40, 1]],
        "b": [[10, 5], [20, 4]],
        "fault": [[20, 3]],
        "restart": [[20, 3]],
    }
    assert drawn(page, "evaluation")["a"] == [[20, 3.5], [40, 1.5]]
    assert drawn(page, "gradient-norm")["b"] == [[10, 1], [20, 1]]
    assert drawn(page, "speed")["a, planned"] == [[step, 100] for step in (10, 20, 30, 40)]
    assert drawn(page, "by-time")["a"] == [[45, 3.5], [110, 1.5]]
    assert drawn(page, "by-cost") == {"a": [[2, 3.5], [4, 1.5]]}
    assert drawn(page, "ledger") == {"steps": [[0.8, 0]], "downtime": [[1, 0]]}  # Where each bar ends.
    expect(page.locator("#loss .cartesianlayer path.js-line")).to_have_count(4)
    expect(page.locator("#target tbody tr").first.locator("td")).to_have_text(
        ["a", "40", "4,000", "1.8 min", "$4.00"]
    )
    expect(page.locator("#config td:visible")).to_have_text(["optimizer.lr", "0.001", "0.5"])

    page.locator("#loss .legendtoggle").first.click()
    expect(page.locator("#loss .cartesianlayer path.js-line")).to_have_count(2)
    buttons = page.locator("#loss .modebar-btn")
    titles = buttons.evaluate_all("all => all.map(button => button.dataset.title)")
    assert [title.split()[0] for title in titles] == ["Zoom", "Pan", "Reset", "Download"]
    with page.expect_download() as download:
        buttons.last.click()
    assert download.value.path().read_bytes().startswith(b"\x89PNG")


def test_markup_is_shown_as_text(opened, tmp_path):
    events, ledger = [start(), {"event": "fault", "error": MARKUP}], {"steps": 1}
    path = write_run(tmp_path / NAME, events=events, config={"data": {"train": MARKUP}}, ledger=ledger)
    page = opened(path, write_run(tmp_path / "plain", [8, 7]))

    assert page.title() == f"meshrun: {NAME}, plain"
    for selector in ("#overview .run", "#loss .legendtext", "#ledger .ytick"):
        expect(page.locator(selector).first).to_have_text(NAME)
    expect(page.locator("#config td:visible").nth(1)).to_have_text(MARKUP)
    expect(page.locator("#incidents td").last).to_have_text(MARKUP)
    hover(page, "#loss .cartesianlayer .point")
    expect(page.locator("#loss .hovertext tspan.line")).to_have_text([NAME, f"Step 40: {MARKUP}"])
    expect(page.locator("main :is(img, b, a[href], a[*|href])")).to_have_count(0)


def test_one_spike_in_a_long_run_is_drawn(opened, tmp_path):
    losses = [2 + n % 7 / 100 for n in range(100_000)]
    losses[54_321] = 9
    page = opened(write_run(tmp_path / "long", losses))
    _, points = page.locator("#loss .chart").evaluate(DRAWN)[0]
    assert points[-1][0] == 1_000_000
    assert [543_220, 9] in points
    assert len(points) < 2100


def test_old_runs_and_one_that_has_not_begun(opened, tmp_path):
    page = opened(*ROOT.glob("tests/stored/*/run"), write_run(tmp_path / "new", []))
    assert set(drawn(page, "loss")) == {"run-v1/run", "lora-v1/run", "lora-v2/run"}
    expect(page.locator("#overview")).to_contain_text("no metrics yet")


def test_a_forecast_is_drawn_with_its_runs_and_their_names_stay_text(opened, tmp_path):
    shapes = [(size, size * ratio) for size in (1e5, 4e5, 16e5) for ratio in (5, 10, 20)]
    lines = [f"{n},{d},{1 + 44 / n**0.35 + 173 / d**0.4}" for n, d in shapes]
    (file := tmp_path / "<b>&amp;.csv").write_text("\n".join(["parameters,tokens,loss", *lines]))
    page = opened(file, "--parameters", "10M", "--tokens", "200M", command="forecast")
    traces = drawn(page, "by-flops")
    assert len(traces["runs, the larger models darker"]) == 9
    assert traces["forecast"] == [pytest.approx([1.2e16, 1 + 44 / 1e7**0.35 + 173 / 2e8**0.4], rel=1e-4)]
    expect(page.locator("#runs td").first).to_have_text(f"{file.name}:2")
