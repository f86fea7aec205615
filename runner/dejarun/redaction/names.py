"""Which names say that their value is a secret."""

import re
from enum import IntEnum
from functools import lru_cache


class Secrecy(IntEnum):
    """What a name says of its value."""

    NONE = 0
    IF_RANDOM = 1  # `carrier_token`: a secret only if it looks generated
    IF_SETTING = 2  # `CARRIER_TOKEN`: a secret, except as a constant in source code
    IF_DIGITS = 3  # `date_of_birth`
    ALWAYS = 4


def _set(words: str) -> frozenset[str]:
    return frozenset(words.split())


# Secrets only when they are the whole name: "pin_number" aside, "pin_color" is none.
_WHOLE = _set(
    "token authorization proxyauthorization cookie cookies setcookie credentials secrets apikeys "
    "passwords pwd pin pincode cvv cvv2 cvc jwt bearer requirepass masterauth"
)
_SURE = (
    "password", "passwd", "passphrase", "secret", "apikey", "accesskey", "secretkey", "privatekey",
    "accesstoken", "authtoken", "apitoken", "cardnumber", "accesssignature",
    "passwort", "kennwort", "wachtwoord", "motdepasse",
)  # fmt: skip
_LAST = _set("pwd psk senha credential credentials jwt authorization cookie")
# For each vague word, what before it makes it a secret, and what makes it none.
_VAGUE = {
    "key": (
        _set(
            "api access secret private priv signing subscription encryption master account "
            "license licence auth consumer hmac aes admin app application ssh"
        ),
        _set(
            "sort sorting partition primary foreign unique cache idempotency object s3 row hash "
            "range public pub publishable site issue project lookup group routing dedup dedupe "
            "lock index search map dict hot short shortcut translation message field column "
            "config input output memory context state next last first start end evaluated file "
            "blob parent thread item entry record tag meta metadata registry parameter option "
            "websocket host pressed order source target name id dimension"
        ),
    ),
    "token": (
        _set(
            "access refresh auth id session api bot bearer security private csrf xsrf oauth "
            "secret personal admin sas"
        ),
        _set(
            "page pagination next continuation cursor sync resume max min num n eos bos pad unk "
            "sep cls mask stop start end first last prev previous current special per cancel "
            "cancellation progress idempotency request input output new to get is"
        ),
    ),
    "pass": (
        _set(
            "db database pg postgres mysql mongo redis rabbitmq smtp imap mail email ftp sftp ssh "
            "ldap proxy admin root user login auth key store"
        ),
        _set(
            "boarding first second last single multi one two forward backward render low high "
            "band by must should all did is day season num n max"
        ),
    ),
    "salt": (_set(""), _set("")),
    "auth": (_set("basic"), _set("no use require requires skip enable disable")),
}
# After the word, these make the name one of something about the secret.
_ABOUT = _set(
    "id ids name names type types kind path file filename dir url uri endpoint host header field "
    "param prefix suffix length len size count counts limit limits usage budget min max ttl "
    "timeout expiry expires expiration expired lifetime age at date time enabled disabled required "
    "policy pattern re regex format algorithm alg method mode provider backend version arn ref "
    "source label hint prompt placeholder error errors message manager mgr store vault class "
    "reset changed updated status strength rules validators hashers index offset map table cache "
    "user username login email sock socket scope scopes issuer audience region domain env var "
    "stdin command cmd fingerprint last4 rate through"
)
# And these leave it the name of the secret itself.
_VARIANT = _set(
    "prod production live dev development test staging stage local old new value string text "
    "base base64 b64 hex pem json data binary plain raw confirm confirmation again hash primary "
    "secondary"
)
_PERSONAL = re.compile(
    r"(?:^|_)(?:dob|date_?of_?birth|birth_?date|birthday|ssn|social_security|iban|passport"
    r"|(?:tele|cell|mobile)?phone|mobile|msisdn|fax)(?:_?(?:numbers?|no))?$"
)
_WORD = re.compile(r"[A-Z]+(?![a-z])\d*|[A-Z]?[a-z]+\d*|\d+")

# What every such name holds, for a search in RE2.
STEMS = (
    r"(?i:passw|pass[ _-]?phrase|secret(?: key)?|token|credential|auth|cookie|bearer|pwd|jwt|cv[vc]"
    r"|psk|salt|senha|kennwort|wachtwoord|mot[_-]?de[_-]?passe"
    r"|requirepass|card[ _-]?number|access[ _-]?signature|[_.-](?:key|pass)|pin\b|pin[ _-]?code"
    r"|(?:api|access|private|signing|subscription|encryption|master|account|licen[sc]e|app) ?key)"
    r"|[a-z0-9](?:Key|Pass)| (?:Key|Pass)\b|KEY|PASS|\bpass\\*[\"']?[:=]"
)
PERSONAL_STEMS = (
    r"(?i:dob\b|birth|ssn\b|social[ _-]?security|iban|passport|phone|mobile|msisdn|fax)"
)


def words(name: str) -> list[str]:
    """Alike for snake, kebab and camel case."""
    return [word.lower() for word in _WORD.findall(name)]


def is_personal(name: str) -> bool:
    return bool(_PERSONAL.search("_".join(words(name))))


@lru_cache(maxsize=4096)
def secrecy(name: str) -> Secrecy:
    """Of the default rules. `token.type` is about a secret, and `token.prod` is one."""
    if name.count("{") > name.count("}"):  # a piece of code, which only ends in a name
        return Secrecy.NONE
    outer, _, own = name.rpartition(".")
    if outer and is_variant(words(own)):
        return secrecy(outer)
    parts, is_upper = words(own), own.isupper()
    if "".join(parts) in _WHOLE:
        return Secrecy.ALWAYS
    found = _by_last_word(words(name), is_upper) if own != name else Secrecy.NONE
    if name[:2].lower() == "x-" and name.lower().endswith(("token", "auth")):
        return Secrecy.ALWAYS
    for end in range(len(parts), 0, -1):
        suffix = parts[end:]
        if suffix and suffix[0].rstrip("0123456789") in _ABOUT:
            break
        level = _by_last_word(parts[:end], is_upper)
        if suffix and level:
            if end == 1 and parts[0] in _VAGUE and not is_variant(suffix):
                continue  # "key_func", "TOKEN_PLUS"
            if not is_variant(suffix):
                level = min(level, Secrecy.IF_SETTING if is_upper else Secrecy.IF_RANDOM)
        found = max(found, level)
    return found


def is_variant(suffix: list[str]) -> bool:
    """Whether these words only say which of several secrets is meant."""
    return all(word.isdigit() or word in _VARIANT for word in suffix)


def _by_last_word(parts: list[str], is_upper: bool) -> Secrecy:
    if not parts:
        return Secrecy.NONE
    last = parts[-1].rstrip("0123456789")
    before = parts[-2] if len(parts) > 1 else ""
    if last and ((before + last).endswith(_SURE) or last in _LAST):
        return Secrecy.ALWAYS
    for word, (sure, harmless) in _VAGUE.items():
        if not last.endswith(word):
            continue
        glued = last.removesuffix(word)
        if (glued or before) in sure:
            return Secrecy.ALWAYS
        if (glued or before) in harmless or (glued and word != "token" and not is_upper):
            break
        if word == "key" and not before and not glued:
            return Secrecy.IF_RANDOM if is_upper else Secrecy.NONE
        is_setting = is_upper and before and not glued and word != "auth"
        return Secrecy.IF_SETTING if is_setting else Secrecy.IF_RANDOM
    return Secrecy.NONE


_CREDENTIAL = re.compile(
    r"(?i)(?:auth|authorization|key|token|secret|cookie|password|session)$"
    r"|(?:^|[-_])(?:pass|(?:key|secret|credential|webhook)s?)$"
)


def is_credential_name(name: str) -> bool:
    """For a header, a URL's parameter or a variable: a secret's name, or a vaguer one like "key".

    These are where credentials are put. In other data, see `Rules.is_secret_name`.
    """
    return bool(_CREDENTIAL.search(name)) or secrecy(name) >= Secrecy.IF_SETTING
