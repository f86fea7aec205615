"""Finds personal data by the name of its field, or by its own form."""

import re
from collections.abc import Iterator
from typing import Literal

from dejarun.common.text import lazy_pattern
from dejarun.redaction import names, stand_ins
from dejarun.redaction.escapes import QUOTES
from dejarun.redaction.forms import Found
from dejarun.redaction.patterns import compiled
from dejarun.redaction.stand_ins import Kind

# A "name" field may name a thing, and a "role" field such as `recipient` may hold an id.
Field = Literal["person", "name", "role", "street", "address", "postcode", "phone", "birth", "id"]

_ROLES = (
    "customer client user passenger travell?er patient guest recipient sender contact employee "
    "applicant candidate buyer payer payee holder owner assignee student "
    "person beneficiary caller attendee reviewer ship_to bill_to cardholder policyholder insured "
    "requester spouse guardian next_of_kin creditor debtor"
)
# These may name things too, so their value counts only if it is two capitalised words.
_MAYBE_ROLES = "user client member subscriber driver tenant billing shipping"
_NAMED: dict[Field, str] = {
    "birth": "(?:dob|date_of_birth|birth_da(?:te|y))(?:_day|_month|_year)? birth_(?:month|year) "
    r"(?:day|month|year)_of_birth \bbday \bborn geburtsdatum date_de_naissance",
    "phone": r"(?:tele|cell|mobile)?phones?(?:_numbers?|_no|_home|_work)?(?:_\d)? \btel msisdn "
    "(?:mobile|fax|whatsapp)(?:_number|_no)? contact_(?:number|no) telefon(?:o|nummer)?",
    "id": "(?:ssn|social_security|iban|passport|(?:national|tax|taxpayer|personal|government)_id"
    "|id_card|driv(?:er.?s?|ing)_licen[sc]e|national_insurance|nino|bank_account|cpf|dni|bsn|pesel"
    "|aadhaar|personnummer|codice_fiscale|steuer_id|mrn)(?:_number|_no)? "
    "(?:id|identity|nhs|tax|account|medical_record|insurance|medicare)_number",
    "person": "(?:first|last|given|family|middle|maiden|full|legal|nick|sur|fore)_names? "
    f"(?:{'|'.join(_ROLES.replace('client user ', '').split())})_names? name_on_card lname "
    "vorname nachname pr~nom nom_de_famille apellidos? cognome sobrenome voornaam achternaam",
    "street": r"street(?:_name|_address|_line)?(?:_\d)? addr(?:ess)?(?:_line)?_\d address_lines? "
    "stra(?:ss|~)e calle straat",
    "address": r"address(?:es)? adresse anschrift direcci~n indirizzo endere~o line\d \bline",
    "postcode": "zip(?:_code)? post(?:al)?_code plz code_postal",
    "role": f"(?:{'|'.join(_ROLES.split())})s? (?:{'|'.join(_MAYBE_ROLES.split())})_name",
    "name": "f?names? nom nombre nome family given first middle last",
}
_FIELDS = {
    field: lazy_pattern(rf"(?:^|_)(?:{names.spaced(each)})$") for field, each in _NAMED.items()
}
_OF_THINGS = lazy_pattern(
    r"(?:^|_)(?:company|business|product|tool|file|model|repo|repository|org|organization|store"
    r"|table|class|function|city|country|plan|device)_(?:full_|legal_|nick_?)?names?$"
)
_PLAIN_NAME = lazy_pattern(rf"^(?:display_|real_)?(?:{names.spaced(_NAMED['name'])})$")

_MONTH = r"(?i:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]{0,6}\.?"
_DAY = r"\d\d?(?:st|nd|rd|th)?"
_DATE = (
    rf"\d{{4}}[/-]\d\d[/-]\d\d|\d\d?[/.-]\d\d?[/.-]\d{{2,4}}"
    rf"|{_MONTH} {_DAY},? \d{{4}}|{_DAY}[ -](?:of )?{_MONTH},?[ -]\d{{4}}"
)
_FORMS = (
    r"(?P<phone>\+[1-9](?:[ .()-]{0,2}\d){9,14}|(?:\b1-)?(?:\(\d{3}\) ?|\b[2-9]\d\d-)\d{3}-\d{4})"
    r"|\b(?P<identity>[0-8]\d\d-\d\d-\d{4})"
    r"|\b(?P<iban>[A-Z]{2}\d\d(?: ?[A-Z0-9]{4}){2,7}(?: ?[A-Z0-9]{1,3})?)"
    r"|\b(?i:dob|date of birth|birth ?da(?:te|y)|born)\b(?: is| on| as| to|[ :*(,-])*"
    rf"(?P<birth>{_DATE})"
    rf"|\b(?i:from|to|cc|author)[{QUOTES}]?: *[{QUOTES}]*(?P<name>[^<>:@\n{QUOTES}]+)[{QUOTES}]? <"
    # The lines of a vCard.
    r"|[\n\x00-\x05](?:FN|N)(?:;[\w=;-]+)?:(?P<person>[^\s\x00-\x05][^\r\n\x00-\x05]+)"
    r"|\bADR(?:;[\w=;,-]+)?:[^;\n\x00]*;[^;\n\x00]*;(?P<street>[^\r\n\x00-\x05]+)"
)
_SURE = " ".join(each for field, each in _NAMED.items() if field not in ("name", "role"))
_OTHER_ROLES = f"(?:{names.spaced(_MAYBE_ROLES)})_?name|member|people|billing_?[dD]etails"
_ANY_ROLE = f"(?i:{names.spaced(_ROLES)}|{_OTHER_ROLES})s?"
# Matches each field's name with the separator after it, which sets it apart from prose.
NAMES = (
    rf"(?i:{names.spaced(_SURE)}|{names.spaced(_NAMED['name'])})"
    rf"(?:[{QUOTES}:=;|>*)\[\]\t\r\n]|, ?| [ :=|\r\n\xe2])"
    rf"|(?i:{names.spaced(_NAMED['role'])})[{QUOTES}]?: ?\[?[{QUOTES}]?[A-Z\xc3-\xef]"
    rf"|(?i:{names.spaced(_ROLES)})(?:[,\t\r\n]| ?\|)|[a-z]_(?:name|number) "
)
_KEY_END = r"""\\*["']?: ?"""
# The signs of those fields and forms in encoded JSON, for the fast first pass.
FIELD_SIGNS = (
    rf"(?i:{names.spaced(_SURE + ' mail')})"
    r"""(?:\\*["']|[:=;|>*\[\]]|,\S|\\+[nrt]| [ :=|\\\xe2]|[\w, ]*\) (?i:values))"""
    rf"""|given{_KEY_END}\[|name{_KEY_END}\{{|(?i:{names.spaced(_ROLES)})(?: ?\||,\w|\\+t)"""
    r"|  (?:\w+ )*\w+_(?:name|number) "
    rf"""|{_ANY_ROLE}{_KEY_END}"""
    r"""(?:\[?\{|\[?\\+n|\[?\\*["']?[A-Z\xc3][^\s"]* [A-Z\xc3])"""
)
SIGNS = (
    r"\+[1-9][\d .()-]{9}|\d{3}[)-] ?\d{2,3}-\d{4}|[A-Z]{2}\d\d ?[A-Z0-9]{4} ?[A-Z0-9]{4} ?\w{3}"
    r"|(?i:born|dob|birth)[a-z :*(,-]{1,16}(?:\d|[A-Z][a-z.]+ \d)| <[\w.+-]+@"
    r'|(?:\\n|")F?N[:;]\S|ADR[:;]'
)

_STARTS_WITH_DATE = lazy_pattern(_DATE.encode())
_PART = rf"(?:0?[1-9]\d{{0,3}}|{_MONTH})(?![\w/:-]|\.\d| \w)"  # a day, a month or a year
# After the name of a date of birth: its parts in brackets, or nested as in YAML, XML or a form.
_SPLIT_DATE = lazy_pattern(
    rf"[{QUOTES}]?(?: ?[:=] ?[\w.]*(?:[\[(](?P<list>[\d\s,]{{8,99}})[\])]|[{{(][^{{}}()]{{0,300}})"
    r"|(?::(?=\r?\n)|>|(?=\[))(?:\W{1,40}(?i:day|month|year)\W{1,8}\w+(?:</\w+)?){1,3})".encode()
)
_NAMED_PART = lazy_pattern(rf"\b(?i:day|month|year)\W{{1,8}}({_PART})".encode())
_PHONE = lazy_pattern(rb"[+(]{0,2}\d(?:[ .()/-]{0,2}\d){5,15}")
_ID = lazy_pattern(rb"(?=(?:\D{0,12}\d){4})[A-Z\d]++(?:[ ./-][A-Z\d]++(?![a-z]))*+|\w*\d{4}\w*")
_POSTCODE = lazy_pattern(
    rb"\b(?:\d{5}-\d{3,4}|\d{4} ?[A-Z]{2}|\d{4,6}|\d\d-\d{3}|[A-Z]{1,2}\d[A-Z\d]? ?\d[A-Z][A-Z\d]?"
    rb"|[A-Z]\d[A-Z] ?\d[A-Z]\d)\b"
)
_VALUES: dict[Field, list[tuple[re.Pattern[bytes], Kind]]] = {
    "birth": [
        (_STARTS_WITH_DATE, "birth"),
        (_PHONE, "secret"),
        (lazy_pattern(_PART.encode()), "secret"),
    ],
    "phone": [(_PHONE, "phone")],
    "postcode": [(_POSTCODE, "postcode")],
    "id": [(_ID, "identity")],
}
_FLAT = rb"(?i:(?:flat|apt|apartment|unit|suite|floor)\.? #?\w{1,5}[,\n] ?)"
_ROAD = rb" (?:Street|St|Road|Rd|Lane|Avenue|Ave|Drive|Close|Way)\b"
_STREET = lazy_pattern(
    rb"%s?(?:[^,\n\d]*+[,\n] ?){0,2}?(?:\d+, )?[^,\n]*(?:\d|%s)[^,\n]*" % (_FLAT, _ROAD)
)
_HOUSE_NUMBER = lazy_pattern(
    rb"(?:(?![a-z]++[^.])(?:\S+\s){1,6})?#?\d+[A-Za-z]?(?:[/-]\d+)?,?(?:\s\S+){0,8}"
    rb"|(?:[A-Z]\S*\s){0,5}[A-Z]\S*%s|[\xe3-\xed].*\d.*" % _ROAD
)
_NUMBER_LAST = lazy_pattern(rb"(?:[^\s\d]+ ){1,4}\d+[a-z]?")
_SAYS_ROAD = lazy_pattern(rb"(?i)(?:%s|stra(?:ss|..)e|str\.|weg|straat|laan) \d" % _ROAD)
_LETTERS = r"(?:[A-Za-z]|[\xc3-\xe1\xe3-\xef][\x80-\xbf]+)++"
_WORD = lazy_pattern(rf"{_LETTERS}(?:(?:['\x06]|\xe2\x80\x99)(?!s\b){_LETTERS})?".encode())
# A name as people type it, with a nickname or a note, but no path, address or id.
_NAME = lazy_pattern(rb"[^/@_=:{<$\d]{1,100}(?: #?\d\w{0,8}\)?)?|[A-Z -]+/[A-Z -]+")
_PARTICLES = "van von de der den del della di da dos du la le bin ibn al el"
_CAPITALISED = lazy_pattern(
    rb"(?![a-z])%s(?:(?:(?<=\b[A-Z])\.|(?<=\b[MD][rs])\.|(?<=Mrs)\.)?"
    rb"[ -](?:(?:%s) )*(?![a-z])%s){0,4}"
    % (_WORD.pattern, _PARTICLES.replace(" ", "|").encode(), _WORD.pattern)
)
# Titles, and words that are never hidden as names, since requests and results need them.
_NO_NAME = lazy_pattern(
    f"(?i){names.spaced(_PARTICLES)}|mrs?|ms|miss|mx|dr|prof|sir|jr|sr|iii?|and|of|the|unknown|none"
    "|null|true|false|na|user|assistant|system|tool|text|string|function|message|content|model|name"
    "|type|role|test|guest|customer|anonymous|admin|required|optional|first|last|full|stop|."
    "|not|provided|available|redacted|rd|th|nd"
)
_BUSINESS = lazy_pattern(
    rb"\b(?:Hotel|Restaurant|Cafe)\b| (?:Inc|Ltd|LLC|GmbH|AG|Corp|Co|Company|Group|Bank|Shop|Store"
    rb"|Team|Support|Services?|Bot|Agent|Coffee|Clinic|Hospital|Pharmacy|Engineering|Systems)\b"
)
_GREETING = lazy_pattern(rb"(?:Hello|Hi|Hey|Dear|Thanks?|Good|Yes|No|Please|Where|What|How)\b")
# A form's validation message, such as "This field is required."
_MESSAGE = lazy_pattern(
    rb" (?:is|be|must|should|cannot|your|name|required|blank)\b|^(?i:invalid|missing)|(?: \S+){12}"
)
# A switch, or the address of a machine or wallet, says nothing of a person.
_KEY = lazy_pattern(
    rf"\b(\w++)[{QUOTES}]?[:=](?! ?(?i:true|false)| ?[{QUOTES}]?(?:0x|\d+\.\d+\.\d+\.))".encode()
)
_SAYS_PERSON = lazy_pattern(rb"(?i)\bdob|birth|\bssn|passport|\b(?:given|lname)\b")
_HAS_MAIL = lazy_pattern(
    rb"(?i)\b(?:work|home|primary|personal)?_?e?_?mail(?:s|_?addr\w*)?\b|gender"
)
_MAY_SAY_PERSON = lazy_pattern(rb"(?i)phone|mobile|street|(?<!ip_)(?<!mac_)address|\bage\b")
_SAYS_THING = lazy_pattern(rb"(?i)\b(?:sku|cuisine|opening_?hours|parameters|stars)\b")
_MAY_SAY_THING = lazy_pattern(rb"(?i)\b(?:price|rating|website|industry)\b")
_THINGS = (
    "company companies business(?:es)? organi[sz]ation org vendor supplier merchant store shop "
    "hotel restaurant branch(?:es)? clinic hospital pharmacy warehouse carrier product"
)
_ABOVE = lazy_pattern(
    rf"(?:(?P<role>{_ANY_ROLE}|\bname)|\b(?i:{names.spaced(_THINGS)})s?)[{QUOTES}]?:[\s\[,-]*$".encode()
)
_OBJECT = lazy_pattern(rb"\{[^{}]*\}")
_CALENDAR = frozenset(
    word.lower().encode()
    for month in (*stand_ins.MONTHS, "Sunday", "Monday")
    for word in (month, month[:3])
)
_BEFORE_A_MONTH = lazy_pattern(
    rb"(?i)(?:\d(?:st|nd|rd|th)?|\b(?:in|of|by|until|from|since|during|early|late|mid|next|last))"
    rb"[ -]\Z"
)
_AFTER_A_MONTH = lazy_pattern(rb"[ ,.-]{1,2}\d")
_VERBS = frozenset(b"may will mark bill grant do can".split())
_AFTER_A_VERB = lazy_pattern(rb" (?:I|you|we|it|the|this|that|they|there|as|be|not|my|your)\b")


def field_named(name: str, with_people: bool) -> Field | None:
    words = "_".join(names.words(name))
    field = next((field for field, pattern in _FIELDS.items() if pattern.search(words)), None)
    if field in ("birth", "phone", "id"):
        return field
    is_other = _OF_THINGS.search(words) or (field == "name" and not _PLAIN_NAME.search(words))
    return field if with_people and not is_other else None


def by_form(text: bytes, with_people: bool) -> Iterator[Found]:
    for match in compiled(_FORMS).finditer(text):
        kind, (start, end) = match.lastgroup.decode(), match.span(match.lastindex)
        if kind in ("name", "person", "street"):  # a mail's header may name a thing
            field: Field = "role" if kind == "name" else kind
            yield from in_field(field, text, start, end, True) if with_people else ()
            continue
        if kind == "iban":
            end = start + _iban_length(text[start:end])
        is_joined = re.match(rb"[\w.+/-]", text[start - 1 : start]) and kind != "birth"
        if end > start and not is_joined and not re.match(rb"[\w/=-]|\.\d", text[end : end + 2]):
            yield start, end, kind


def _iban_length(value: bytes) -> int:
    """The length of the valid IBAN that starts a value, or 0. A word in capitals may follow it."""
    for candidate in (value, value.rpartition(b" ")[0]):
        text = candidate.decode().replace(" ", "")
        if len(text) >= 15 and text.isalnum():
            digits = "".join(str(int(each, 36)) for each in text[4:] + text[:4])
            if int(digits) % 97 == 1:
                return len(candidate)
    return 0


def in_field(field: Field, text: bytes, start: int, end: int, is_whole: bool) -> list[Found]:
    """Find personal data in a field's value. Unless `is_whole`, other text may follow the value."""
    if field in ("person", "name", "role"):
        return _person(field, text, start, end, is_whole)
    if field in ("street", "address"):
        return _address(field, text, start, end, is_whole)
    for pattern, kind in _VALUES[field]:
        if found := pattern.match(text, start, end):
            return [
                (start, found.end(), "iban" if field == "id" and _iban_length(found[0]) else kind)
            ]
    return []


def split_date(text: bytes, at: int) -> list[Found]:
    """Find the day, month and year of the date of birth whose name ends here."""
    if not (date := _SPLIT_DATE.match(text, at)):
        return []
    part = re.compile(rb"(\d+)") if date["list"] else _NAMED_PART
    return [(*each.span(1), "secret") for each in part.finditer(text, *date.span())]


def _person(field: Field, text: bytes, start: int, end: int, is_whole: bool) -> list[Found]:
    is_sure = is_whole and field == "person"
    name = _NAME.fullmatch(text, start, end) if is_whole else _CAPITALISED.match(text, start, end)
    plain = re.sub(rb",| ?\(.*", b"", name[0]).strip(b" .") if name else b""
    if not name or _BUSINESS.search(plain) or _MESSAGE.search(plain):
        return []
    if field == "name" and is_whole and plain.count(b" ") == 1:
        plain = plain.title() if plain.isascii() else plain  # typed in lower case
    if not is_sure and (_GREETING.match(plain) or not _CAPITALISED.fullmatch(plain)):
        return []
    # In a transcript, "Customer:" leads a sentence.
    is_said = not is_whole and re.match(rb" ?[A-Za-z?]", text[name.end() : name.end() + 2])
    if (field == "role" and (is_said or b" " not in plain)) or (
        field == "name" and not _belongs_to_person(text, start, name.end())
    ):
        return []
    words = _WORD.finditer(text, start, name.end())
    found: list[Found] = [
        (*word.span(), "name")
        for word in words
        if not _NO_NAME.fullmatch(word[0].decode("latin-1"))
    ]
    has_street = field == "role" and re.match(rb", \d", text[name.end() : end])
    return found + _address("address", text, name.end() + 2, end, False) if has_street else found


def _belongs_to_person(text: bytes, start: int, end: int) -> bool:
    """Whether the record around this `name`, or the key above that record, shows a person."""
    before, after = text[max(0, start - 1500) : start], text[end : end + 300]
    for _ in range(2):
        before, after = _OBJECT.sub(b"", before), _OBJECT.sub(b"", after)
    above, brace, own = before.rpartition(b"{")
    if not brace or own.endswith(b" "):  # a text, not an object
        above = own[: own.rstrip().rfind(b"\n") + 1]
    fields = b" ".join(_KEY.findall(own[-300:] + b" " + after.partition(b"}")[0]))
    if (key := _ABOVE.search(above.rstrip(b", ")[-40:])) and not key["role"]:
        return bool(_SAYS_PERSON.search(fields))
    return says_person(fields, bool(key))


def says_person(fields: bytes, is_under_role: bool = False) -> bool:
    """Whether a record with these fields describes a person, and not a shop or the like."""
    may_be = (is_under_role or _MAY_SAY_PERSON.search(fields)) and not _MAY_SAY_THING.search(fields)
    is_likely = (may_be or _HAS_MAIL.search(fields)) and not _SAYS_THING.search(fields)
    return bool(is_likely or _SAYS_PERSON.search(fields))


def _address(field: Field, text: bytes, start: int, end: int, is_whole: bool) -> list[Found]:
    """Find the street and the postcode of an address. The town between them is not hidden."""
    before = text[max(0, start - 200) : start].lower()
    line = re.search(rb"\bline(\d?)\W*\Z", before)
    if line and not re.search(rb"addr|ship|bill|city" if line[1] else rb"address\W+\{", before):
        return []
    is_street_only = field == "street" and is_whole
    is_card = is_street_only and text[start - 1] == ord(";")  # a vCard's parts end at semicolons
    last = start + len(text[start:end].partition(b";")[0]) if is_card else end
    street = _STREET.match(text, start, min(last, start + 200))
    stop = street.end() if street else last if is_street_only else start
    value = text[start:stop].rstrip(b" .")
    has_words = re.search(rb"[A-Za-z\xc3-\xef][a-zA-Z\x80-\xbf]", value)
    if not has_words or len(value) > 90 or re.search(rb"://|@|[=(){}]|0x|\d[.:]\d", value):
        return []
    is_road = _NUMBER_LAST.fullmatch(value) and (field == "street" or _SAYS_ROAD.search(value))
    if _MESSAGE.search(value) or not (is_street_only or is_road or _HOUSE_NUMBER.fullmatch(value)):
        return []
    postcode = _POSTCODE.search(text, stop, min(end, stop + 80))
    found: list[Found] = [(start, start + len(value), "street")]
    return [*found, (*postcode.span(), "postcode")] if postcode else found


def is_name_here(text: bytes, start: int, end: int) -> bool:
    """Whether a word that is known as a name is not a month or a verb in this place."""
    word = text[start:end].lower()
    if word in _CALENDAR and (
        _AFTER_A_MONTH.match(text, end) or _BEFORE_A_MONTH.search(text[max(0, start - 9) : start])
    ):
        return False
    return not (word in _VERBS and _AFTER_A_VERB.match(text, end))
