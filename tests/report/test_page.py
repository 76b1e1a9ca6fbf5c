import json
import shutil
import subprocess
import sys
from xml.etree import ElementTree

import pytest
from playwright.sync_api import sync_playwright

from loaderbench.cli.report import main
from reports import publish
from simulated import LOADERS, around, save, trials

CLASSES = ["1.10", "NA", "=cmd", "<b>", "$x$", r"$\bad$"]
FILTER = f"filter [{', '.join(CLASSES)}]"
MESSAGE = "<script>document.title='ran'</script> | @all"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    rows = trials(None, status="failed", workers=0, cells={"message": MESSAGE})
    for number, loader in enumerate(LOADERS):
        rows += trials(*around(90 * 1.4**number, 2), loader=loader, filter=json.dumps(CLASSES))
    path = save(tmp_path_factory.mktemp("results"), rows)
    publish([path], path)
    return path


@pytest.fixture(scope="module")
def page(folder):
    chromium = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None)
    if not chromium:
        pytest.skip("Chromium is not on PATH: install the package chromium.")
    with sync_playwright() as playwright:
        flags = ["--disable-gpu", "--disable-quic", "--host-resolver-rules=MAP * ~NOTFOUND"]
        browser = playwright.chromium.launch(executable_path=chromium, args=flags)
        page = browser.new_page(offline=True)
        page.goto((folder / "report.html").as_uri())
        yield page
        browser.close()


def test_the_table_sorts_by_number_with_gaps_last_and_can_be_searched(page):
    def loaders():
        return page.locator("#configurations tbody tr:visible td:first-child").all_inner_texts()

    page.get_by_role("button", name="Samples/s").click()
    assert loaders() == [*LOADERS[::-1], "pytorch"]
    page.get_by_role("button", name="Samples/s").click()
    assert loaders() == [*LOADERS, "pytorch"]
    page.get_by_role("button", name="Loader").click()
    assert loaders() == sorted([*LOADERS, "pytorch"])
    page.fill("#search", "ffcv")
    assert loaders() == ["ffcv"]


@pytest.mark.parametrize("width", [360, 1280])
def test_the_page_fits_and_has_its_figures_offline(page, width):
    page.set_viewport_size({"width": width, "height": 800})
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    assert page.evaluate("[...document.images].map(image => image.naturalWidth > 0)") == [True] * 5


@pytest.mark.parametrize(("width", "chart"), [(360, "article .bar:visible"), (1280, "article img:visible")])
def test_the_decision_fits_on_the_first_screen_and_the_ranking_has_a_chart(page, width, chart):
    page.set_viewport_size({"width": width, "height": 800})
    assert page.locator("#decision").evaluate("box => box.getBoundingClientRect().bottom + scrollY") < 800
    assert page.locator(chart).count()


def test_the_page_opens_with_the_answer_and_keeps_users_text_as_text(page):
    answer = page.locator("article").first.inner_text()
    assert answer.startswith("Take s3torch with 2 workers and batch 64.")
    assert FILTER in answer
    assert FILTER in page.locator("article img").first.get_attribute("alt")
    assert MESSAGE in page.locator("#problems").inner_text()
    assert page.title() != "ran"
    assert "loaderbench run experiment=simulated" in page.locator("#setup").inner_text()


def test_figures_and_markdown_keep_users_text_as_text(folder):
    words = " ".join(ElementTree.parse(folder / "figures/wait_tail.svg").getroot().itertext()).split()
    assert FILTER in " ".join(words)
    markdown = (folder / "report.md").read_text(encoding="utf-8")
    assert r"\<b\>, \$x\$" in markdown
    assert "<script>" not in markdown
    assert "@all" not in markdown


@pytest.mark.parametrize(
    ("rows", "words"),
    [
        ([], "Nothing was measured"),
        (trials(None, status="unavailable"), "Nothing was measured"),
        (trials(None, cells={"command": "verify"}), "passed: 1 of 1"),
    ],
)
def test_a_report_without_speeds_drops_the_figures_of_an_earlier_one(tmp_path, rows, words):
    (tmp_path / "figures").mkdir()
    for name in ("wait_tail_2.png", "mine.png"):
        (tmp_path / "figures" / name).touch()
    assert words in publish([save(tmp_path, rows)], tmp_path).read_text(encoding="utf-8")
    assert [file.name for file in (tmp_path / "figures").iterdir()] == ["mine.png"]


def test_the_command_joins_folders_and_csvs(tmp_path, capsys):
    folder = save(tmp_path / "a", trials(*around(200)))
    (tmp_path / "b.csv").write_text("trial_id;status;loader;samples_per_s\nt;ok;mine;12,5\n")
    assert main([str(folder), str(tmp_path / "b.csv"), "--out", str(tmp_path / "both")]) == 0
    assert str(tmp_path / "both/report.html") in capsys.readouterr().out
    markdown = (tmp_path / "both/report.md").read_text(encoding="utf-8")
    assert "200 samples/s" in markdown
    assert "mine delivers 12.5 samples/s" in markdown


def test_the_tables_need_no_matplotlib_and_the_report_no_torch():
    code = (
        "import sys, loaderbench.results.tables, loaderbench.report.terminal; assert 'matplotlib' not in sys.modules;"
        "import loaderbench.report.page; assert 'torch' not in sys.modules"
    )
    assert subprocess.run([sys.executable, "-P", "-c", code], check=False).returncode == 0
