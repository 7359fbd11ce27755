"""Render horizontal bar charts as SVG."""

from html import escape

CHART_WIDTH, LABEL_WIDTH, LINE_HEIGHT = 720, 250, 26


def render_bar_chart(panels):
    """`panels` maps each title to {label: value}. The first bar of each panel is highlighted."""
    elements, y = [], 0
    for title, values in panels.items():
        y += LINE_HEIGHT + 8
        elements.append(f'<text x="16" y="{y}" font-weight="bold">{escape(title)}</text>')
        for index, (label, value) in enumerate(values.items()):
            y += LINE_HEIGHT
            length = round((CHART_WIDTH - LABEL_WIDTH - 60) * value / (max(values.values()) or 1))
            elements += [
                f'<text x="{LABEL_WIDTH - 8}" y="{y}" text-anchor="end">{escape(label)}</text>',
                f'<rect x="{LABEL_WIDTH}" y="{y - 14}" width="{length}" height="18" '
                f'fill="{"#a8b0b9" if index else "#0b6bcb"}"/>',
                f'<text x="{LABEL_WIDTH + length + 6}" y="{y}">{value:.2f}</text>',
            ]
    header = (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{CHART_WIDTH}" height="{y + LINE_HEIGHT}" '
        'font-family="sans-serif" font-size="14" fill="#1f2328">'
    )
    background = '<rect width="100%" height="100%" fill="#fff"/>'
    return "\n".join([header, background, *elements, "</svg>\n"])
