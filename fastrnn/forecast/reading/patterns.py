"""Patterns that classify cells and column names."""

import re
import unicodedata

_MONTH_SPELLINGS = (
    "january januar janvier janv enero ene gennaio janeiro",
    "february februar février févr febrero febbraio fevereiro fev",
    "march märz mrz mär mars marzo março",
    "april avril avr abril abr aprile",
    "may mai mayo maggio maio",
    "june juni juin junio giugno junho",
    "july juli juillet juil julio luglio julho",
    "august août agosto ago",
    "september sept septembre septiembre settembre setembro set",
    "october oktober okt octobre octubre ottobre outubro out",
    "november novembre noviembre novembro",
    "december dezember dez décembre déc diciembre dic dicembre dezembro",
)
MONTHS = {name: number for number, names in enumerate(_MONTH_SPELLINGS, 1) for name in (names[:3], *names.split())}
PERIODS = {"month": 12, "quarter": 4}
_BOUNDARY = rf"(?<![a-z])(?P<side>end|start|begin)[a-z]*[ _-](?:in |on )?(?:\d\d? )?(?P<month>{'|'.join(MONTHS)})\b"
YEAR_BOUNDARY = re.compile(_BOUNDARY)
FISCAL_YEAR_NAME = re.compile(rf"(?:fiscal|financial|tax)[ _]?(?:year|yr).*|fy|年度|geschäftsjahr|year\W+{_BOUNDARY}.*")
PART_NAMES = {
    "year": "year|yr|yyyy|yy|jahr|année|annee|año|ano|anno|年|년|год|" + FISCAL_YEAR_NAME.pattern,
    "quarter": "(?:fiscal[ _]?)?(?:quarter|qtr)|quartal|trimestre",
    "month": "fiscal[ _]?(?:month|period)|month|mon|mo|mm|monat|mois|mes|mês|mese|月|월|месяц",
    "week": "week|wk|woche|kw|semaine|semana",
    "dayofyear": "doy|day.?of.?year",
    "day": "day|dy|dd|tag|jour|día|dia|giorno|日|일|день",
    "hour": "hour|hr|hh|stunde|heure|hora|時|时",
    "minute": "minute|分",
    "second": "second|秒",
}
_TIME_NAME = re.compile(
    r"(?:.*[ _.])?(?:date|datum|fecha|datetime|timestamp)(?:[ _.].*)?|(?:unix[ _]?)?time|ds|t|zeit|period|step|epoch"
    r"|年月日?時?|日付|日期|дата|" + "|".join(PART_NAMES.values()),
    re.IGNORECASE,
)
TOTAL = re.compile(
    r"(?:\d{4} )?(?:(?:grand |sub-?)?totals?|sum|summe|gesamt|average|mean|合計|合计|итого)(?: \d{4})?:?", re.IGNORECASE
)
# Weekday names and ordinal suffixes, which are redundant in a date.
DATE_FILLER = re.compile(
    r"\b(?:mon|tues?|wed(?:nes)?|thu(?:rs)?|fri|sat(?:ur)?|sun)(?:day)?\b|(?<=\d)(?:st|nd|rd|th)\b"
)
CLOCK = re.compile(
    r"(?<!\d)(?P<hour>\d\d?)(?::(?P<minute>\d\d?)(?::(?P<second>\d\d?(?:[.,]\d+)?))?|(?= ?[ap]m|[時时]))[時时]?"
    r" ?(?P<half>[ap]m)? ?(?P<zone>z|utc|gmt)? ?(?P<offset>[+-]\d\d(?::?\d\d)?)?$"
)
_DATE_WORDS = {*MONTHS, *"tqwmz年月日時时년월일", "am", "pm", "utc", "gmt", "de", "fy", "qfy", "p"}
YEAR = r"(?:1[5-9]|2[01])\d\d"
COMPACT_DATE = re.compile(YEAR + r"(?:(?:0[1-9]|1[0-2])(?:[0-3]\d(?:[0-2]\d(?:[0-5]\d){0,2})?)?)?")
_MISSING = re.compile(r"[\W_]*|n/?a|n\.a\.|nan|nat|null|none|nil|missing|[+-]?inf(?:inity)?|#[a-z/0]+[!?]?")
# Signs, currency and percent around digits. Currency is a sign such as "$" or "R$", or a code such as "EUR".
_CODES = "USD|EUR|GBP|CHF|JPY|CNY|INR|CAD|AUD|SEK|NOK|DKK|PLN"
_CURRENCY = rf"(?:[A-Z]{{0,2}}[$¢-¥\u20a0-\u20bf円元%]|{_CODES}|kr\.?|zł|Kč)"
MULTIPLIERS = {"k": 1e3, "K": 1e3, "m": 1e6, "M": 1e6, "mn": 1e6, "Mio": 1e6, "B": 1e9, "bn": 1e9, "Mrd": 1e9}
# A multiplier or a unit, unless it makes the cell part of a date: "5 Jan", "3rd", "2020Q3", "9am"; or signs it: "5 CR".
_SUFFIX = (
    rf"(?! ?(?i:{'|'.join(MONTHS)}|st|nd|rd|th|[ap]m|q|[cd]r|[年月日時时년월일])\b|(?<=\d{{4}}) ?[QMWqmw]\d)"
    rf" ?(?:°?[^\W\d_]{{1,7}}[23]?|°|{_CURRENCY}(?=/))(?:/\w{{1,5}})?"
)
NUMBER = re.compile(
    rf"(?P<before>(?:< ?)?[-+( ]*{_CURRENCY}?[-+( ]*)"
    r"(?P<digits>\d{1,3}(?:[.,' ]\d{2,3}(?=[.,' ]\d{3}))*[.,' ]\d{3}(?:[.,]\d*)?|\d+(?:[.,]\d*)?|[.,]\d+)"
    rf"(?P<exponent>[eE][-+]?\d+)?(?:(?P<suffix>{_SUFFIX})\.?)??(?P<after>[ )]*{_CURRENCY}?[ )]*-?)"
)
# Dashes that stand for zeros: the cents of "120,-", and all of "$ -" in a spreadsheet's accounting format.
ZERO_DASH = re.compile(rf"(?<=\d[.,])--?(?= *{_CURRENCY}?$)|^{_CURRENCY} *-$|^- *{_CURRENCY}$")
_TYPOGRAPHY = str.maketrans("\u2212\u2013\u2019", "--'")
_MAX_VALUE_LENGTH = 64  # characters; also bounds the patterns' time on prose


def normalize_text(cell: str) -> str:
    """Replace full-width digits, typographic minus signs and no-break spaces with their ASCII forms."""
    return cell if cell.isascii() else unicodedata.normalize("NFKC", cell).translate(_TYPOGRAPHY)


def match_number(cell: str) -> re.Match[str] | None:
    """Split a formatted number into the groups of `NUMBER`."""
    return NUMBER.fullmatch(ZERO_DASH.sub("00", normalize_text(cell))) if len(cell) < 100 else None


def is_time_name(name: str) -> bool:
    """Return whether `name` is a usual name of a time column."""
    return bool(_TIME_NAME.fullmatch(name[:_MAX_VALUE_LENGTH]))


def is_date_label(cell: str) -> bool:
    """Return whether a header cell is a date more precise than a year."""
    return classify_cell(cell) == "date" or (len(cell) > 4 and bool(COMPACT_DATE.fullmatch(cell)))


def parse_period(cell: str, part: str) -> int | None:
    """Return the number of a "month" such as "Jan", "M01" or "1月", or of a "quarter" such as "Q1"."""
    name = normalize_text(cell).lower().rstrip(".")
    match = re.fullmatch(r"(?:q|qtr) ?([1-4])|([1-4])q" if part == "quarter" else r"[mp]?(\d\d?)[月월]?", name)
    return int(match[1] or match[2]) if match else MONTHS.get(name) if part == "month" else None


def classify_cell(cell: str) -> str:
    """Return "missing", "number", "quantity" (a number with a unit), "clock", "date" or "text"."""
    if len(cell) > _MAX_VALUE_LENGTH:
        return "text"
    if match := match_number(cell):
        return "number" if (match["suffix"] or "k").strip() in MULTIPLIERS else "quantity"
    cell = normalize_text(cell).lower()
    if _MISSING.fullmatch(cell):
        return "missing"
    if CLOCK.match(cell):
        return "clock"
    words = re.findall(r"[^\W\d_]+", DATE_FILLER.sub("", cell))
    runs = len(re.findall(r"\d+", cell))
    dated = runs > 1 or (runs == 1 and any(word in MONTHS or word in ("年", "fy") for word in words))
    return "date" if dated and cell[0].isalnum() and _DATE_WORDS.issuperset(words) else "text"
