import pytest

from dejarun.report.wording import case_id
from tests.report.browsing import chromium, serving, token_of
from tests.report.history import HOSTILE, HOUR, MORNING, History, add_trial, month

NAME = "long" * 40 + HOSTILE


@pytest.fixture(scope="module")
def browser():
    with chromium() as launched:
        yield launched


@pytest.fixture(scope="module")
def urls(tmp_path_factory):
    history = month(tmp_path_factory.mktemp("month"))
    run = add_trial(history, "nightly", MORNING - HOUR, NAME, question=NAME.replace("\udc80", ""))
    report = history.write()
    trial = f"/runs/{run}/cases/{case_id(NAME)}/trials/1"
    paths = ["/", "/jobs/nightly", f"/runs/{run}", trial, "/traces", "/traces/aa11", "/reports"]
    with history.store, serving(history) as site:
        token = token_of(history.deployment)
        yield [report.html.as_uri(), f"{site}/?token={token}", *(site + path for path in paths)]


@pytest.mark.parametrize(("width", "scheme"), [(1280, "light"), (360, "dark")])
def test_every_page_fits_is_styled_and_loads_nothing(browser, urls, width, scheme):
    with browser.new_page(viewport={"width": width, "height": 740}, color_scheme=scheme) as page:
        page.goto(urls[1])
        urls, requested, complaints = [urls[0], *urls[2:]], [], []
        page.on("request", lambda request: requested.append(request.url))
        page.on("console", lambda message: complaints.append(message.text))
        page.on("dialog", lambda dialog: (complaints.append(dialog.message), dialog.dismiss()))
        for url in urls:
            page.goto(url)
            assert page.evaluate("document.documentElement.scrollWidth") <= width, url
            background = page.evaluate("getComputedStyle(document.body).backgroundColor")
            assert background == {"light": "rgb(246, 246, 244)", "dark": "rgb(18, 20, 23)"}[scheme]
    assert (requested, complaints) == (urls, [])


@pytest.mark.parametrize("width", [1280, 360])
def test_the_first_screen_answers_all_three_questions(browser, urls, width):
    with browser.new_page(viewport={"width": width, "height": 640}) as page:
        page.goto(urls[0])
        verdicts = page.locator(".verdict")
        assert [text[1:] for text in verdicts.all_text_contents()] == [
            "No change",
            *["Changed"] * 2,
        ]
        last = verdicts.last.bounding_box()
        assert last["y"] + last["height"] < 640


def test_a_phone_shows_each_jobs_newest_nights_under_its_own_dates(browser, urls):
    with browser.new_page(viewport={"width": 360, "height": 740}) as page:
        page.goto(urls[0])
        scrolls = """[...document.querySelectorAll('*')].filter(e =>
            e.scrollWidth > e.clientWidth + 1 && getComputedStyle(e).overflowX == 'auto').length"""
        assert page.evaluate(scrolls) == 0
        for block in page.locator(".block").all():
            cells, date = block.locator(".job td:visible"), block.locator(".dates span").last
            newest, label = cells.last.bounding_box(), date.bounding_box()
            assert (cells.count(), date.inner_text()) == (10, "10 Mar")
            assert abs(newest["x"] + newest["width"] - label["x"] - label["width"]) < 2


def test_240_cases_fold_and_open_without_script(browser, urls):
    with browser.new_page(java_script_enabled=False) as page:
        page.goto(urls[0])
        suite = page.locator(".block").first
        rows = suite.locator("tr:not(.job, .dates):visible")
        assert rows.count() == 8
        assert rows.locator("td.stale").all_text_contents() == ["s"]
        suite.locator("summary").click()
        assert rows.count() == 240


def test_a_browser_signs_in_with_the_token(browser, tmp_path):
    history = History(tmp_path, {"web": {"token": "pässword:1"}})
    credentials = {"username": "me", "password": "pässword:1"}
    with serving(history) as site, browser.new_page(http_credentials=credentials) as page:
        page.goto(site)
        page.get_by_role("link", name="Reports").click()
        assert page.locator("h1").inner_text() == "Reports"
