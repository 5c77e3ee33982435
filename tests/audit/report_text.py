"""Helpers for assertions on the visible text of an HTML report."""

import html
import re

# Technical terms that the report's summary must avoid, since it is written for non-specialists.
JARGON = re.compile(
    r"\b(RMSE|AUC|SHA|TLS|CDN|bits?|encoder|features?|head|interval|chance|gallery|phase|entropy|classifier"
    r"|held-out|inversion|generator|protocol|proxy)\b",
    re.IGNORECASE,
)


def extract_visible_text(document):
    body = document[document.index("<body>") :]
    return " ".join(html.unescape(re.sub(r"<[^>]*>", " ", body)).split())
