"""Telling labels from text that only looks like them."""

import re
from collections.abc import Iterable

# What stands for a blank in a column of numbers or times.
BLANK_WORDS = frozenset({"na", "n/a", "#n/a", "<na>", "nan", "nat", "null"})

_MONTH = "(jan|febr?)(uary)?|mar(ch)?|apr(il)?|may|june?|july?|aug(ust)?|sep(t|tember)?|oct(ober)?|(nov|dec)(ember)?"
_YEAR, _DAY, _TIME = r"(1[5-9]|2[01])\d\d", r"[\d\W]*(st|nd|rd|th)?", r"\d{1,2}:\d\d(:\d\d(\.\d+)?)?\s*([ap]m)?"
_DATE_FORMS = (
    r"\d{1,4}[-/.]\d{1,2}[-/.]\d{1,4}",
    rf"{_YEAR}([-/ ]?[qwm]\d\d?|[-/](0?\d|1[012]))",
    rf"\d\d?[-/]{_YEAR}",
    r"q\d[-/ ]?\d{2,4}",
    rf"(?=.*\d)([a-z]{{3,9}},? )?{_DAY}\W*({_MONTH}){_DAY}[\d\W]*",
)
_DATES = re.compile(rf"({'|'.join(_DATE_FORMS)})([ t,]+{_TIME}.*)?|{_TIME}", re.IGNORECASE)
_AMOUNTS = re.compile(r"([^\w<>]{0,3}|[A-Z]{1,2}\$ ?|[A-Z]{3} )\d[\d.,'\s]*\)?(?P<unit>[^\d+_-]{0,12}[23²³]?)")

# With no more labels than this, each seen this often, categories learn all that numbers would.
_FEW_LABELS, _OFTEN = 12, 10

# Labels this short, such as "a" and "A", may well differ by their case alone.
_SHORT = 2


def disguise(labels: list[str], rows: int) -> str | None:
    """How to convert a column's distinct labels, if nearly all are dates or amounts in a form that is not read."""
    if len(labels) < 4 or len(labels) <= min(_FEW_LABELS, rows / _OFTEN):
        return None
    labels, enough = labels[:1000], 0.9 * min(len(labels), 1000)
    if sum(len(label) < 64 and bool(_DATES.fullmatch(label)) for label in labels) >= enough:
        return "dates. Convert it with pandas.to_datetime(column, format=...) or Polars' str.to_datetime"
    units = [
        found["unit"].strip().rstrip("s")
        for label in labels
        if len(label) < 64 and (found := _AMOUNTS.fullmatch(label))
    ]
    if len(units) >= enough and len(set(units)) <= 3:
        return (
            "numbers. Remove any unit or currency and convert it with pandas.to_numeric, or read the file with its "
            "decimal= and thousands="
        )
    return None


def folded(label: str) -> str:
    """A label without the case and spacing that a slip changes."""
    return " ".join((label.casefold() if sum(map(str.isalpha, label)) > _SHORT else label).split())


def are_slips(spellings: Iterable[str]) -> bool:
    """Whether labels that fold alike are plainly one: each word is in capitals, in small letters, or capitalised."""
    words = (word for label in spellings for word in re.findall(r"[^\W\d_]+", label))
    return all(word.isupper() or word[1:] == word[1:].lower() for word in words)
