"""The report in a real browser."""

import json
import shutil

import pytest
from support.project import ROOT, STEPS

HOSTILE = "<img src=x onerror=alert(1)> $x$ [red]"


@pytest.mark.skipif(not shutil.which("chromium"), reason="chromium is not on PATH")
def test_the_report_answers_first_loads_nothing_and_keeps_text_as_text(project):
    from playwright.sync_api import sync_playwright

    for file in (ROOT / "tests/data/gb10").iterdir():
        (project / file.name).write_text(file.read_text().replace('"gb10"', json.dumps(HOSTILE)))
    project.config |= {"subjects": [{"name": "gb10", "kind": "records", "files": "k*.json"}, STEPS]}
    project.run()
    assert project.table("backends", ".").select("n", "subject").rows() == [
        (1, "s"),
        (2, "s"),
        (4, "gb10"),
        (8, "gb10"),
    ]

    with sync_playwright() as playwright:
        page = playwright.chromium.launch(
            executable_path=shutil.which("chromium"), args=["--disable-background-networking"]
        ).new_page()
        requests = []
        page.on("request", lambda request: requests.append(request.url))
        page.goto(url := (project / "results/report.html").as_uri())
        assert requests == [url]
        metered = page.locator(".subject", has_text="Qwen")
        assert page.locator("h1").inner_text().endswith("That is subject s.")
        assert f" on {HOSTILE}, with k=3 up to batch size 1" in metered.locator("h3").first.inner_text()
        cells = metered.locator("table").first.locator("tbody tr").first.locator("td").all_inner_texts()
        assert cells[1:] == ["80.0", "45.1", "3", "1.77x", "1.86x"]
        export = metered.locator("details", has=page.get_by_text("export/vllm.json")).locator("pre")
        assert json.loads(export.text_content())["num_speculative_tokens"] == 3
        widths = page.locator("img").evaluate_all("images => images.map(image => image.naturalWidth)")
        assert len(widths) == page.locator("figure").count() >= 9 and min(widths) > 0
        page.set_viewport_size({"width": 390, "height": 800})
        assert page.evaluate("document.documentElement.scrollWidth") <= 390
