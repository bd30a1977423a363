"""Users' text as a page or a terminal shows it, so that it can drive neither."""

import re

# Controls, what reorders the text around it, and the halves of surrogate pairs, which UTF-8 cannot hold.
_UNSEEN = re.compile("\r(?!\n)|[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def visible(text: str) -> str:
    return _UNSEEN.sub(lambda match: match[0].encode("unicode_escape").decode(), text)
