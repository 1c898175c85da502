"""Writes generated tables into the pages of the docs."""

END = "<!-- End -->"


def table(header, rows):
    rule = ["--:" if isinstance(cell, int) else "---" for cell in rows[0]]
    cells = [[f"{cell:,}" if isinstance(cell, int) else cell for cell in row] for row in rows]
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, rule, *cells])


def rewrite(page, target, paragraphs, part=""):
    """Replaces what stands between the marker of that `make` target and the next end marker."""
    begin = f"<!-- Written by `make {target}`{part and ': '}{part} -->"
    before, rest = page.read_text().split(begin)
    page.write_text("\n\n".join([before + begin, *paragraphs, END + rest.partition(END)[2]]))
    return page
