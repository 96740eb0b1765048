"""HTML helpers for check.html and the report. Each page is a self-contained file."""

import base64
import io
from collections.abc import Sequence
from html import escape

from PIL import Image

from vltune.data import boxes

REFERENCE, PREDICTED = "#2b8a3e", "#d9480f"  # the colours of boxes
STYLE = """
body { font: 15px/1.45 system-ui, sans-serif; color: #1f2328; max-width: 1120px;
       margin: 2em auto; padding: 0 1em }
small { color: #57606a }
.picture { position: relative; display: inline-block; line-height: 0; margin: 0 4px 4px 0 }
.picture svg { position: absolute; left: 0; top: 0; width: 100%; height: 100% }
.picture rect { fill: none; stroke-width: 2px; vector-effect: non-scaling-stroke }
"""


def outlines(pixel_boxes: Sequence[Sequence[float]], size: tuple[int, int], colour: str) -> str:
    """Return SVG rectangles for boxes in pixel coordinates. A point becomes a small square."""
    shapes = []
    for box in pixel_boxes:
        left, top, *rest = boxes.to_model(box, size, boxes.thousandths)
        right, bottom = rest or (left + 8, top + 8)
        place = f'x="{left}" y="{top}" width="{right - left}" height="{bottom - top}"'
        shapes.append(f'<rect {place} stroke="{colour}"/>')
    return "".join(shapes)


def picture(image: Image.Image, name: str, rectangles: str = "") -> str:
    file = io.BytesIO()
    image.save(file, "JPEG", quality=85)
    content = base64.b64encode(file.getvalue()).decode()
    html = f'<img alt="{escape(name)}" src="data:image/jpeg;base64,{content}">'
    if rectangles:
        html += f'<svg viewBox="0 0 1000 1000" preserveAspectRatio="none">{rectangles}</svg>'
    return f'<span class="picture">{html}</span>'


def document(title: str, style: str, body: str) -> str:
    head = '<meta charset="utf-8"><meta name="viewport" content="width=device-width">'
    head += f"<title>{title}</title><style>{STYLE}{style}</style>"
    return f'<!doctype html><html lang="en"><head>{head}</head><body>{body}</body></html>'
