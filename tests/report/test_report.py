"""The HTML page that `ckptorch report` writes."""

from xml.etree import ElementTree

from ckptorch.record import events as e
from support.journals import long_past, make_job


def test_the_report_is_self_contained_and_text_stays_text(user):
    nasty = "<script>alert('&')</script>"
    past = [*long_past(3, None), e.Setback("save", nasty), e.Ended("failed", nasty)]
    make_job(user.job_dir(), past, command=("./fit", nasty))
    page = user("report", "job", "-o", "-").stdout
    assert "<script" not in page and "http" not in page.replace("http-equiv", "")
    assert ".useful {" in page
    body = ElementTree.fromstring(page[page.index("<body") : page.index("</html>")])
    text = " ".join(body.itertext())
    assert text.count(nasty) >= 2
    assert all(title in text for title in ("Timeline", "Checkpoints", "in the queue", "useful"))
