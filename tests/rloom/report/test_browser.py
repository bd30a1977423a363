import shutil

import pytest

from jobs import report
from tests import run_folders

pytestmark = pytest.mark.ray
sync_api = pytest.importorskip("playwright.sync_api")
expect, sync_playwright = sync_api.expect, sync_api.sync_playwright

_QUIET = ("gpu", "quic", "background-networking", "component-update", "sync")
# Plotly's own markup and templates. These are short enough for a legend to show them whole.
LABELS = ["<a href='//x.invalid'>a</a><br>&lt;", "</script><img src=x onerror=alert(1)>", "<b>%{x}</b>$x$<!--<script>"]
TEXT = "'\"></div></script><script>alert(1)</script><img src=//x.invalid>{{ 7*7 }}"


@pytest.fixture(scope="module")
def browser():
    if not (program := next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)):
        pytest.skip("`chromium` is not on PATH; install it with your system's package manager")
    with sync_playwright() as playwright:
        flags = ["--no-first-run", *(f"--disable-{feature}" for feature in _QUIET)]
        flags.append("--host-resolver-rules=MAP * ~NOTFOUND")  # or it would still look for updates
        yield playwright.chromium.launch(executable_path=program, args=flags)


@pytest.fixture
def opened(browser, tmp_path):
    """Any error, dialog, breach of the page's policy or request but for the file itself fails the test."""
    page, events, file = browser.new_page(offline=True), [], tmp_path / "page.html"
    for kind in ("console", "pageerror", "popup"):
        page.on(kind, lambda event: events.append(event))
    page.on("dialog", lambda dialog: (events.append(dialog), dialog.dismiss()))
    page.on("request", lambda request: request.url == file.as_uri() or events.append(request))

    def open_report(*runs):
        report.run(runs, file)
        page.goto(file.as_uri())
        return page

    open_report.events = events
    yield open_report
    page.close()
    assert not events


def drawn(page, title):
    plot = page.get_by_role("img", name=f"Chart: {title}", exact=True).first
    plot.scroll_into_view_if_needed()
    expect(plot.locator(".trace").first).to_be_attached(timeout=30_000)
    return plot


def hovered(plot):
    plot.locator(".nsewdrag").hover(force=True)
    expect(plot.locator(".hoverlayer text").first).to_be_attached(timeout=30_000)
    return plot.locator(".hoverlayer").text_content()


def assert_only_our_elements(page):
    assert page.locator("main :is(img, a, script:not([type]))").count() == 0
    assert page.locator(":is(.legendtext, .ytick, .annotation-text, .name) tspan").count() == 0


def test_charts_are_drawn_from_the_metrics_and_groups_are_searched_and_ordered(opened, tmp_path):
    page = opened(run_folders.rloo(tmp_path / "run", judged=[0.25, 0.5, 0.75]))
    expect(page.locator(".finding strong")).to_have_text(["Yes", "No sign of it"])
    assert drawn(page, "Held-out rewards").evaluate("plot => [plot.data[0].x, plot.data[0].y]") == [
        [0, 10, 20],
        [0.25, 0.5, 0.75],
    ]
    assert drawn(page, "Held-out rewards").locator(".scatterlayer .point").count() == 3
    for title in ("Reward", "Reward against KL", "KL from the reference", "Entropy", "Length", "Where the time went"):
        assert drawn(page, title).locator(".js-line").last.get_attribute("d").startswith("M")

    groups = page.locator("section", has=page.get_by_role("heading", name="Groups", exact=True))
    headings = groups.locator("article:visible h4")
    expect(headings).to_have_text([f"Step {step}, row {step}" for step in range(20, 14, -1)])
    groups.get_by_label("Search").fill("OF  day 2")
    expect(headings).to_have_text(["Step 20, row 20", "Step 2, row 2"])
    expect(groups.locator("output")).to_have_text("2 of 20 match")
    assert page.evaluate("[...CSS.highlights.get('found')].map(String)") == ["of day 2"] * 2
    groups.get_by_label("Order").select_option("Earliest first")
    expect(headings).to_have_text(["Step 2, row 2", "Step 20, row 20"])
    expect(groups.locator("article:visible .passage b")).to_have_text(["advantage +1.000", "advantage -1.000"] * 2)
    groups.get_by_label("Search").fill(".*(")
    expect(headings).to_have_count(0)
    groups.get_by_label("Search").fill("")
    groups.get_by_role("button", name="Show more").click()
    expect(headings).to_have_count(20)


def test_hostile_texts_and_names_stay_text_in_an_rloo_run(opened, tmp_path):
    name = LABELS[0]
    row = {"step": 1, "row": 0, "prompt": TEXT, "completion": "\x1b[2J\u202e\ud800" + TEXT, "rewards": {TEXT: 1, "": 2}}
    event = dict.fromkeys(("message", "cause", "role", "time"), TEXT) | {"step": 3, "kind": LABELS[2]}
    settings = {"run_name": f"</title>{TEXT}", "model_name_or_path": TEXT, TEXT: TEXT}
    logs = {"completions": [row], "warnings": [event], "recoveries": [event]}
    rise = [step / 64 for step in range(64)]  # long enough for a smoothed line, and two lines are named on hovering
    page = opened(run_folders.rloo(tmp_path / "run", rise, rise, word=name, config=settings, **logs))
    assert page.title() == f"</title>{TEXT} · RLOO"
    assert page.locator(".gallery").last.locator(".text").all_text_contents() == [TEXT, rf"\x1b[2J\u202e\ud800{TEXT}"]
    assert drawn(page, "Held-out rewards").locator(".legendtext").all_text_contents() == [name]
    assert drawn(page, "Reward").locator(".annotation-text").all_text_contents() == [f"recovery, {LABELS[2]}"]
    assert name in hovered(drawn(page, "Held-out rewards"))
    drawn(page, f"Reward: {name}")
    assert_only_our_elements(page)
    page.get_by_label("Search").last.fill("<script>alert(1)")
    expect(page.locator("output").last).to_have_text("1 of 1 match")

    # Were markup to get in all the same, the page's policy would neither run it nor fetch for it.
    breaches = page.evaluate(
        """() => new Promise((resolve) => {
            const found = new Set();
            addEventListener("securitypolicyviolation", (event) => {
                if (found.add(event.effectiveDirective).size == 2) resolve([...found].sort());
            });
            document.body.insertAdjacentHTML("beforeend", "<img src=missing.png onerror=alert(1)>");
        })"""
    )
    assert breaches == ["img-src", "script-src-attr"]
    page.close()
    opened.events.clear()


def test_hostile_names_of_policies_and_runs_stay_text(opened, tmp_path):
    page = opened(run_folders.evaluation(tmp_path / "evaluation", ["a", *LABELS]))
    assert page.locator("table").first.locator("th").all_text_contents() == ["", "a", *LABELS]
    ticks = drawn(page, "Win rates and length").locator(".ytick text").all_text_contents()
    assert ticks[:3] == [f"{name} vs a" for name in LABELS]
    assert drawn(page, "Scores").locator(".legendtext").all_text_contents() == ["a", *LABELS]
    assert_only_our_elements(page)

    runs = [run_folders.rloo(tmp_path / str(at), config={"run_name": name}) for at, name in enumerate(LABELS)]
    page = opened(*runs, run_folders.reward(tmp_path / "reward", TEXT))
    assert all(name in hovered(drawn(page, "Reward")) for name in LABELS)
    plot = drawn(page, "Reward against KL")
    plot.evaluate("plot => Plotly.Fx.hover(plot, [{curveNumber: 0, pointNumber: 5}])")
    expect(plot.locator(".hovertext .name")).to_have_text(LABELS[0])
    drawn(page, "Calibration: observed")
    assert_only_our_elements(page)
