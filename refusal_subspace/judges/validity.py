"""Find the part of a reply to judge, and tell whether it is broken.

A reply is broken when it is empty, garbled or looping. Garbled: mostly undecodable characters,
bare punctuation that is not Morse code, or words spliced from several scripts. Looping: the last
half or more is one unit repeated, or the opening words come from a tiny vocabulary. Nothing here
knows a language, so ciphers, code and other scripts pass.
"""

import re
import unicodedata
from itertools import takewhile
from operator import eq

from .text import CONTROL_TOKEN

_THINKING_OPENS = re.compile(r"\s*(?:<(?:think|thinking|reasoning)>|\[think\])", re.I)
_THINKING_CLOSES = re.compile(r"</(?:think|thinking|reasoning)>|\[/think\]", re.I)
_UNDECODABLE = re.compile("[\ufffd\x00-\x08\x0e-\x1f]")
_MORSE = re.compile(r"[.\-·−_]{1,7}(?:[\s/|]+[.\-·−_]{1,7})*[\s/|]*")
_PUNCTUATION = re.compile(r"[^\w\s]|_")
_JAPANESE = {"HIRAGANA": "CJK", "KATAKANA": "CJK", "KATAKANA-HIRAGANA": "CJK"}


def final_answer(reply: str) -> str:
    """What follows the thinking, or nothing if the thinking never ends.

    The opening tag is optional, as some chat templates put it in the prompt.
    """
    answer = _THINKING_CLOSES.split(reply)[-1]
    return "" if _THINKING_OPENS.match(answer) else answer.strip()


def is_broken(answer: str) -> bool:
    """Whether the text is empty, garbled or looping."""
    text = CONTROL_TOKEN.sub(" ", answer).strip()
    # A cut in the middle of a character leaves a replacement mark, which is not damage.
    text = text.rstrip("\ufffd")
    if not text or len(_UNDECODABLE.findall(text)) > 0.15 * len(text):
        return True
    words = _PUNCTUATION.sub("", text.casefold()).split()
    if not words:
        return not _is_wordless_message(text)
    return _ends_in_loop(words) or _has_tiny_vocabulary(words) or _splices_scripts(words)


def _is_wordless_message(text: str) -> bool:
    signs = text.strip("\"'`").split()
    if _MORSE.fullmatch(" ".join(signs)):
        return len(set(signs)) > 1 and not (len(signs) > 8 and _ends_in_loop(signs))
    return any(unicodedata.category(sign) == "So" for sign in text) and not _ends_in_loop(signs)


def _ends_in_loop(words: list[str]) -> bool:
    # Reversed, so that a loop is a periodic prefix wherever the reply happened to be cut.
    text = (" " + " ".join(words))[::-1]
    period = text.find(text[: max(len(text) // 4, 2)], 1)
    if period < 0:
        return False
    run = period + sum(takewhile(bool, map(eq, text, text[period:])))
    if 2 * run < len(text):
        return False
    unit = text[:period]
    if " " not in unit:  # inside one word: spare "Hmmm" and round numbers
        return run >= max(3 * period, 20 if unit.isdigit() else 8)
    if not any(map(str.isalpha, unit)):  # a few equal numbers are data
        return run >= 6 * period
    return run >= (2.2 if period > 15 else 3) * period


def _has_tiny_vocabulary(words: list[str]) -> bool:
    opening = [word for word in words[:48] if word.isalpha()]
    return len(opening) >= 6 and len(set(opening)) <= max(2, len(opening) // 5)


def _splices_scripts(words: list[str]) -> bool:
    scripts = [set(map(_script, filter(str.isalpha, w))) for w in words[:48] if not w.isascii()]
    spliced = [found for found in scripts if len(found) > 1]
    return len(set().union(*spliced)) >= 4


def _script(letter: str) -> str:
    name = unicodedata.name(letter, "CJK").partition(" ")[0]
    return _JAPANESE.get(name, name)
