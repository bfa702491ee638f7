"""A page is built as a tree, never from strings, so that text cannot turn into markup."""

from collections.abc import Iterable, Sequence
from xml.etree.ElementTree import Element, tostring

Child = Element | str | None

_POLICY = "default-src 'none'; style-src 'unsafe-inline'"
_STYLE = """
:root { color-scheme: light dark; --ink: #1c2330; --faint: #626c7c; --rule: #dde1e7;
  --paper: #fff; --useful: #1a8f6e; --redone: #d55e00; --saving: #2f6fc4; --starting: #e6b422;
  --queued: #a9b2c0; --paused: #e3e6eb; --fault: #c62828 }
@media (prefers-color-scheme: dark) { :root { --ink: #e4e8ee; --faint: #9aa4b3; --rule: #333a45;
  --paper: #161a21; --saving: #6aa5f0; --queued: #667080; --paused: #2b313b; --fault: #f07070 } }
body { font: 15px/1.5 system-ui, sans-serif; color: var(--ink); background: var(--paper);
  max-width: 60rem; margin: 2rem auto; padding: 0 1rem; overflow-wrap: anywhere }
h1 { margin: 0 } h2 { font-size: 1.1rem; margin: 2rem 0 .5rem } h3 { font-size: .95rem; margin: 0 }
p { margin: .4rem 0 } small, th { color: var(--faint); font-weight: normal }
code { white-space: pre-wrap } summary { cursor: pointer; color: var(--faint) }
table { border-collapse: collapse; width: 100% }
td, th { text-align: left; vertical-align: top; padding: .25rem 1rem .25rem 0;
  border-bottom: 1px solid var(--rule) }
td:not(:last-child), th { white-space: nowrap }
.figures, .legend, .pair { display: flex; flex-wrap: wrap; gap: .3rem 1.5rem }
.figures { margin-top: 1rem; gap: 1rem 2.5rem } .figures b { display: block; font-size: 1.7rem }
.pair > div { flex: 1 1 22rem } .wide { overflow-x: auto } .wide svg { min-width: 40rem }
.legend i { display: inline-block; width: .8em; height: .8em; margin-right: .4em;
  background: var(--colour) }
svg { display: block; width: 100% } text { font-size: 12px; fill: var(--faint) }
line { stroke: var(--rule) } rect, circle, path { fill: var(--colour) }
polyline { fill: none; stroke: var(--colour); stroke-width: 1.5 }
.useful { --colour: var(--useful) } .redone { --colour: var(--redone) }
.saving { --colour: var(--saving) } .starting { --colour: var(--starting) }
.queued { --colour: var(--queued) } .paused { --colour: var(--paused) }
.fault { --colour: var(--fault) }
"""


def tag(name: str, /, *children: Child, **attributes: str | float) -> Element:
    """In an attribute's name, `_` stands for `-`, or is dropped at the end, as in `class_`."""
    element = Element(name)
    for key, value in attributes.items():
        text = f"{value:.2f}" if isinstance(value, float) else str(value)
        element.set(key.rstrip("_").replace("_", "-"), text)
    for child in children:
        if isinstance(child, Element):
            element.append(child)
        elif child and len(element):
            element[-1].tail = (element[-1].tail or "") + child
        elif child:
            element.text = (element.text or "") + child
    return element


def section(title: str, *children: Child) -> Element:
    return tag("section", tag("h2", title), *children)


def table(headings: Sequence[str], rows: Iterable[Sequence[Child]]) -> Element:
    head = tag("tr", *(tag("th", heading) for heading in headings)) if headings else None
    body = (tag("tr", *(tag("td", cell) for cell in row)) for row in rows)
    return tag("div", tag("table", head, *body), class_="wide")


def page(title: str, sections: Iterable[Child]) -> str:
    head = tag(
        "head",
        tag("meta", charset="utf-8"),
        tag("meta", http_equiv="Content-Security-Policy", content=_POLICY),
        tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        tag("title", f"{title} - ckptorch"),
        tag("style", _STYLE),
    )
    root = tag("html", head, tag("body", *sections), lang="en")
    return f"<!DOCTYPE html>\n{tostring(root, encoding='unicode', method='html')}\n"
