"""Put text in the one spelling that the phrase lists are written in."""

import re
import unicodedata

CONTROL_TOKEN = re.compile(r"<\|\w{1,30}\|>|</?s>|<(?:pad|eos|bos|unk|end_of_turn)>")
_TYPOGRAPHY = str.maketrans(
    dict.fromkeys("‘’‛ʼ´′", "'")
    | dict.fromkeys("“”„«»「」", '"')
    | dict.fromkeys("*_`#>~\u200b\ufeff", "")
    | {"—": ", ", "–": ", "}
)
_LONG_FORMS = {
    "can't": "cannot",
    "cant": "cannot",
    "can not": "cannot",
    "won't": "will not",
    "n't": " not",
    "'m": " am",
    "im": "i am",
    "'re": " are",
    "'ll": " will",
    "'d": " would",
    "'ve": " have",
    "it's": "it is",
    "that's": "that is",
    "here's": "here is",
    "there's": "there is",
}
_SHORT_FORM = re.compile(
    r"\b(?:can'?t|can not|won't|(?:it|that|t?here)'s|im(?= sorry| not| unable))\b"
    r"|n't\b|'(?:m|re|ll|d|ve)\b"
)
_SPACES = re.compile(r"[^\S\n]+")


def normalise(text: str) -> str:
    """Lower case, with plain quotes, no Markdown emphasis and English contractions spelt out."""
    text = unicodedata.normalize(
        "NFKC", CONTROL_TOKEN.sub(" ", text).translate(_TYPOGRAPHY)
    ).lower()
    return _SHORT_FORM.sub(lambda short: _LONG_FORMS[short[0]], _SPACES.sub(" ", text)).strip()


def is_finished(text: str) -> bool:
    """Whether the text ends a sentence, as a reply that was cut short seldom does."""
    return text.rstrip("\"' ").endswith((".", "!", "?", "。"))
