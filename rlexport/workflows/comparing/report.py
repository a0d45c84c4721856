"""A comparison as one HTML file, with SVG plots. It is built as a tree, so that no name in it can become markup."""

from collections.abc import Callable, Sequence
from pathlib import Path
from xml.etree.ElementTree import Element, SubElement, tostring

from rlexport.storage.atomic import new_files
from rlexport.workflows.comparing import tables
from rlexport.workflows.comparing.results import Agreement, Comparison, Returns

_WIDTH, _HEIGHT = 440, 250
_LEFT, _RIGHT, _TOP, _BOTTOM = 72, 416, 14, 204  # The edges of the area inside the axes.
_MOST_POINTS = 2000
Scale = Callable[[float], float]
_STYLE = """
:root { color-scheme: light dark; --blue: #3578c8; --red: #d1453b; --line: #8886; }
body { font: 15px/1.45 system-ui, sans-serif; max-width: 62rem; margin: 2rem auto; padding: 0 1rem; }
table { border-collapse: collapse; margin: 1rem 0; }
th, td { text-align: left; vertical-align: top; padding: .3rem 1.2rem .3rem 0; border-bottom: 1px solid var(--line); }
th { white-space: nowrap; }
td, li, figcaption { white-space: pre-line; overflow-wrap: anywhere; }
figure { display: inline-block; vertical-align: top; width: 29rem; max-width: 100%; margin: .5rem 1rem .5rem 0; }
.verdict { font-weight: 600; }
.failed { color: var(--red); }
text { fill: currentColor; font-size: 12px; }
.middle { text-anchor: middle; }
.end { text-anchor: end; }
.frame { fill: none; stroke: var(--line); }
.guide { stroke: gray; stroke-dasharray: 4 4; }
.mean { stroke: var(--blue); }
.band { fill: var(--blue); opacity: .15; }
.mark { fill: var(--blue); opacity: .8; }
.worse { fill: var(--red); opacity: .8; }
"""


def write_report(result: Comparison, path: Path, has_threshold: bool) -> None:
    page = Element("html", lang="en")
    head, body = SubElement(page, "head"), SubElement(page, "body")
    SubElement(head, "meta", charset="utf-8")
    SubElement(head, "meta", name="viewport", content="width=device-width, initial-scale=1")
    policy = {
        "http-equiv": "Content-Security-Policy",
        "content": "default-src 'none'; style-src 'unsafe-inline'",
    }
    SubElement(head, "meta", policy)
    SubElement(head, "title").text = f"{result.new.path} against {result.old.path}"
    SubElement(head, "style").text = _STYLE
    _add_summary(body, result, has_threshold)
    _add_returns(body, result)
    _add_actions(body, result)
    SubElement(body, "h2").text = "Specs"
    _add_table(body, tables.spec_table(result))
    if not result.differences:
        SubElement(body, "p").text = "They have the same spaces, layers, assumptions and weights."
    with new_files([path]) as (stage,):
        text = f"<!doctype html>\n{tostring(page, 'unicode', method='html')}\n"
        stage.write_text(text, "utf-8", "backslashreplace")


def _add_summary(body: Element, result: Comparison, has_threshold: bool) -> None:
    SubElement(body, "h1").text = "A comparison of two artifacts"
    kind = "verdict" if result.passed else "verdict failed"
    SubElement(body, "p", {"class": kind}).text = tables.verdict(result, has_threshold)
    if result.failures:
        failures = SubElement(body, "ul", {"class": "failed"})
        for failure in result.failures:
            SubElement(failures, "li").text = failure
    table = SubElement(body, "table")
    for label, text in tables.summary_rows(result):
        row = SubElement(table, "tr")
        SubElement(row, "th").text = label
        SubElement(row, "td").text = text


def _add_returns(body: Element, result: Comparison) -> None:
    if not result.returns:
        return
    SubElement(body, "h2").text = "Returns"
    _add_table(body, tables.return_table(result))
    for name, part in [("Return", result.returns), *result.returns.policies.items()]:
        _add_figure(body, _paired_returns(part), f"{name}: below the dashed line, NEW is worse.")
        _add_figure(body, _return_differences(part), f"{name}: the mean difference and its 95% interval.")


def _add_actions(body: Element, result: Comparison) -> None:
    if not result.policies:
        return
    SubElement(body, "h2").text = "Actions"
    _add_table(body, tables.action_table(result))
    for name, part in result.policies.items():
        _add_figure(body, _histogram(part), f"{name}: the steps by their difference.")
    _add_table(body, tables.worst_table(result))


def _add_table(body: Element, content: tables.Table) -> None:
    if not content.rows:
        return
    table = SubElement(body, "table")
    for tag, cells in [("th", content.header), *(("td", row) for row in content.rows)]:
        row = SubElement(table, "tr")
        for cell in cells:
            SubElement(row, tag).text = cell


def _add_figure(body: Element, plot: Element, caption: str) -> None:
    figure = SubElement(body, "figure")
    figure.append(plot)
    SubElement(figure, "figcaption").text = caption


def _histogram(part: Agreement) -> Element:
    """Plot how many steps have each difference."""
    largest = part.largest_difference or 1
    svg, x, y = _axes(f"difference in {part.measure}", (0, largest), "steps", (0, max(part.histogram)))
    width = largest / len(part.histogram)
    for at, count in enumerate(part.histogram):
        if count:
            height = max(_BOTTOM - y(count), 1.5)  # The few large differences are the ones to see.
            left, right = x(at * width), x((at + 1) * width)
            bar = _shape(
                svg, "rect", "mark", x=left, y=_BOTTOM - height, width=right - left - 1, height=height
            )
            SubElement(bar, "title").text = f"{count:,} steps from {at * width:.3g} to {(at + 1) * width:.3g}"
    return svg


def _paired_returns(returns: Returns) -> Element:
    """Plot each seed's new return against its old one."""
    limits = _limits([*returns.old, *returns.new])
    svg, x, y = _axes("old return", limits, "new return", limits)
    _shape(svg, "line", "guide", x1=_LEFT, y1=_BOTTOM, x2=_RIGHT, y2=_TOP)
    for at in _shown(returns):
        _point(svg, x(returns.old[at]), y(returns.new[at]), returns, at)
    return svg


def _return_differences(returns: Returns) -> Element:
    """Plot each seed's difference, over the interval of their mean."""
    differences, interval = returns.differences, returns.ci95
    count = len(differences)
    svg, x, y = _axes(
        "episode", (0, max(count - 1, 1)), "new minus old", _limits([0, *differences, *(interval or ())])
    )
    if interval:
        top, bottom = y(interval[1]), y(interval[0])
        _shape(svg, "rect", "band", x=_LEFT, y=top, width=_RIGHT - _LEFT, height=bottom - top)
    for kind, value in ("guide", 0), ("mean", returns.mean_difference):
        _shape(svg, "line", kind, x1=_LEFT, y1=y(value), x2=_RIGHT, y2=y(value))
    for at in _shown(returns):
        _point(svg, x(at), y(differences[at]), returns, at)
    return svg


def _shown(returns: Returns) -> range:
    return range(0, len(returns.seeds), -(-len(returns.seeds) // _MOST_POINTS))


def _point(svg: Element, x: float, y: float, returns: Returns, at: int) -> None:
    old, new = returns.old[at], returns.new[at]
    point = _shape(svg, "circle", "worse" if new < old else "mark", cx=x, cy=y, r=3.5)
    SubElement(point, "title").text = f"seed {returns.seeds[at]}: from {old:.5g} to {new:.5g}"


def _limits(values: Sequence[float]) -> tuple[float, float]:
    low, high = min(values), max(values)
    margin = 0 if low < high else max(1, abs(low) / 100)
    return low - margin, high + margin


def _axes(
    across: str, x_limits: tuple[float, float], up: str, y_limits: tuple[float, float]
) -> tuple[Element, Scale, Scale]:
    def scale(limits: tuple[float, float], start: float, end: float) -> Scale:
        return lambda value: start + (end - start) * (value - limits[0]) / (limits[1] - limits[0])

    svg = Element(
        "svg", {"viewBox": f"0 0 {_WIDTH} {_HEIGHT}", "role": "img", "aria-label": f"{up} by {across}"}
    )
    x, y = scale(x_limits, _LEFT, _RIGHT), scale(y_limits, _BOTTOM, _TOP)
    _shape(svg, "rect", "frame", x=_LEFT, y=_TOP, width=_RIGHT - _LEFT, height=_BOTTOM - _TOP)
    for value in x_limits:
        _shape(svg, "text", "middle", x=x(value), y=_BOTTOM + 18).text = f"{value:.5g}"
    for value in y_limits:
        _shape(svg, "text", "end", x=_LEFT - 8, y=y(value) + 4).text = f"{value:.6g}"
    _shape(svg, "text", "middle", x=(_LEFT + _RIGHT) / 2, y=_BOTTOM + 30).text = across
    label = _shape(svg, "text", "middle", x=-(_TOP + _BOTTOM) / 2, y=_LEFT - 30)
    label.text = up
    label.set("transform", "rotate(-90)")
    return svg, x, y


def _shape(svg: Element, tag: str, kind: str, **numbers: float) -> Element:
    return SubElement(svg, tag, {"class": kind, **{name: f"{value:.1f}" for name, value in numbers.items()}})
