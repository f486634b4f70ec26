"""The figures in the manual are those of benchmarks/results/. `make figures` brings them up to date."""

import html

import publish
import pytest


@pytest.mark.parametrize("page", publish.PAGES, ids=lambda page: page.name)
def test_the_tables(page):
    text = page.read_text(encoding="utf-8")
    assert "<!-- end -->" in text
    assert text == publish.published(page)


def test_the_chart():
    drawn = html.unescape(publish.CHART.read_text(encoding="utf-8"))
    assert [label for label in publish.chart_labels().values() if f">{label}<" not in drawn] == []


def test_every_result_is_shown():
    page = publish.PAGES[1].read_text(encoding="utf-8")
    starts = (
        "| {Op} | {Shape} |".format(**line) for line in publish.results.lines(publish.rows_like())
    )
    assert [start for start in starts if start not in page] == []
