"""Judges from a field's name whether its value is a secret."""

import unicodedata
from enum import IntEnum
from functools import lru_cache

from dejarun.common.text import lazy_pattern


class Secrecy(IntEnum):
    """How surely a name marks its value as a secret."""

    NONE = 0
    IF_RANDOM = 1  # `carrier_token`: a secret only if it looks generated
    IF_ODD = 2  # `token`: a secret unless it is everyday words
    IF_SETTING = 3  # `CARRIER_TOKEN`: a secret, except as a constant in source code
    ALWAYS = 4


def _set(words: str) -> frozenset[str]:
    return frozenset(words.split())


# These count only as the whole name, so "pin_color" is not a secret.
_WHOLE = dict.fromkeys(
    _set("proxyauthorization setcookie secrets apikeys passwords jwt requirepass masterauth"),
    Secrecy.ALWAYS,
) | dict.fromkeys(
    _set("token authorization cookie cookies credentials bearer pin pincode pinnumber"),
    Secrecy.IF_ODD,
)
_WHOLE["session"] = Secrecy.IF_RANDOM
_FOREIGN = _set(
    "passwort kennwort zugangscode geheimzahl motdepasse clesecrete cleapi contrasena clavesecreta "
    "claveapi clavedeacceso chavesecreta palavrapasse senha paroladordine chiavesegreta wachtwoord "
    "haslo heslo losenord adgangskode passord salasana jelszo пароль"
)
_SURE = (
    "password", "passwd", "passphrase", "passcode", "secret", "apikey", "accesskey", "secretkey",
    "privatekey", "accesstoken", "authtoken", "apitoken", "cardnumber", "accesssignature",
    "apitokens", "accesstokens", "recoverycodes", "backupcodes", "seedphrase", "recoveryphrase",
    "securityanswer", "securitycode", "verificationcode", *_FOREIGN,
)  # fmt: skip
_LAST = (
    dict.fromkeys(_set("pwd psk jwt cvv cvc"), Secrecy.ALWAYS)
    | dict.fromkeys(_set("credential credentials cookie otp totp mnemonic"), Secrecy.IF_ODD)
    | dict.fromkeys(
        _set("authorization sid sessid sessionid phpsessid jsessionid pw"), Secrecy.IF_RANDOM
    )
    | dict.fromkeys(
        _set("schlussel geheimnis cle jeton clave secreto chave segredo chiave segreto sleutel"),
        Secrecy.IF_RANDOM,
    )
)
# For each vague word: the words before it that make it a secret, and those that rule that out.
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
    "pin": (_set("card atm sim user account security"), _set("gpio led")),
    "signature": (_set("oauth"), _set("thought thinking reasoning function method type")),
    "salt": (_set(""), _set("")),
    "auth": (_set("basic"), _set("no use require requires skip enable disable")),
}
# Suffixes that make a name describe a secret and not hold it, as in "token_type".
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
# Suffixes after which a name still holds the secret, as in "token_prod".
VARIANTS = _set(
    "prod production live dev development test staging stage local old new value string text "
    "base base64 b64 hex pem json data binary plain raw confirm confirmation again hash primary "
    "secondary"
)
_WORD = lazy_pattern(r"[A-Z]+(?![a-z])\d*|[A-Z]?[a-zа-я]+\d*|\d+")  # noqa: RUF001


def spaced(words: str) -> str:
    """Build a pattern for any of these words. `_` is any gap or none, `~` any accented letter."""
    choices = "|".join(sorted(words.split()))  # RE2 merges the common starts of neighbours
    return choices.replace("_", "[ _-]?").replace("~", r"(?:[a-z]|[\xc3-\xc5].)")


# A secret's name holds one of these where a word ends.
STEMS = "(?i:{})|{}".format(
    spaced(
        "passwords? passwd pass_phrase passcode secrets? secret_key token credentials? auth "
        "authorization cookies? bearer pwd jwt cv[vc] psk salt card_number signature "
        r"[.\x5f-](?:key|pass|pin|pw) \bpin pin_(?:code|number) \bsid sess(?:ion)?_id api_keys "
        "(?:api|access|private|signing|subscription|encryption|master|account|licen[sc]e|app)_key "
        "(?:api|access|auth|refresh|session|bot)_token (?:require|store|key)pass "
        r"(?:api|access)_tokens (?:recovery|backup)_codes \bt?otp \bpw mnemonic "
        r"(?:seed|recovery)_phrase security_answer (?:security|verification)_code \bsession "
        "passwort kennwort zugangscode geheim(?:zahl|nis) schl~ssel mot_de_passe cl~_secr~te "
        r"cl~_api \bcl(?:e|\xc3\xa9) jeton contrase~a c[lh]ave(?:_secreta|_api|_de_acceso)? "
        "se[cg]re[td]o palavra_passe senha parola_d.?ordine chiave(?:_segreta)? "
        "wachtwoord sleutel "
        r"h[ae]s~o l~senord adgangskode passord salasana jelsz~ \xd0[\x9f\xbf]\xd0\xb0\xd1\x80"
        r"\xd0\xbe\xd0\xbb\xd1\x8c"
    ),
    r"[a-z0-9](?:Key|Pass|Pin)|[A-Z][A-Za-z]+ (?:Key|Pass)|KEY|PASS",
)


def words(name: str) -> list[str]:
    """The words of a name, alike for snake, kebab and camel case, and with or without accents."""
    letters = unicodedata.normalize("NFKD", name.replace("ł", "l").replace("П", "п"))
    bare = "".join(each for each in letters if not unicodedata.combining(each))
    return [word.lower() for word in _WORD.findall(bare.replace("ß", "ss"))]


@lru_cache(maxsize=4096)
def secrecy(name: str) -> Secrecy:
    """How surely a name holds a secret, under the default rules.

    `token.type` is about a secret, and `token.prod` is one.
    """
    if name.count("{") > name.count("}"):  # a piece of code, which only ends in a name
        return Secrecy.NONE
    outer, _, own = name.rpartition(".")
    if outer and _is_variant(words(own)):
        return secrecy(outer)
    parts, is_upper = words(own), own.isupper()
    if whole := _WHOLE.get("".join(parts)):
        return max(whole, Secrecy.IF_SETTING) if is_upper else whole
    found = _by_last_word(words(name), is_upper) if own != name else Secrecy.NONE
    if name[:2].lower() == "x-" and name.lower().endswith(("token", "auth")):
        return Secrecy.ALWAYS
    for end in range(len(parts), 0, -1):
        suffix = parts[end:]
        if suffix and suffix[0].rstrip("0123456789") in _ABOUT:
            break
        level = _by_last_word(parts[:end], is_upper)
        if suffix and level:
            if end == 1 and parts[0] in _VAGUE and not _is_variant(suffix):
                continue  # "key_func", "TOKEN_PLUS"
            if not _is_variant(suffix):
                level = min(level, Secrecy.IF_SETTING if is_upper else Secrecy.IF_RANDOM)
        found = max(found, level)
    return found


def _is_variant(suffix: list[str]) -> bool:
    """Whether these words only say which of several secrets is meant."""
    return all(word.isdigit() or word in VARIANTS for word in suffix)


def _by_last_word(parts: list[str], is_upper: bool) -> Secrecy:
    if not parts:
        return Secrecy.NONE
    last = parts[-1].rstrip("0123456789")
    before = parts[-2] if len(parts) > 1 else ""
    if last and ("".join(parts[:-1]) + last).endswith(_SURE):
        return Secrecy.ALWAYS
    if level := _LAST.get(last) or (before + last == "sessionid" and Secrecy.IF_RANDOM):
        return level
    for word, (sure, harmless) in _VAGUE.items():
        if not last.endswith(word):
            continue
        glued = last.removesuffix(word)
        if (glued or before) in sure:
            return Secrecy.ALWAYS
        if (glued or before) in harmless or (glued and word != "token" and not is_upper):
            break
        if word in ("key", "signature") and not before and not glued:
            return Secrecy.IF_RANDOM if is_upper else Secrecy.NONE
        is_setting = is_upper and before and not glued and word in ("key", "token", "pass", "salt")
        return Secrecy.IF_SETTING if is_setting else Secrecy.IF_RANDOM
    return Secrecy.NONE


_CREDENTIAL = lazy_pattern(
    r"(?i)(?:auth|authorization|key|token|secret|cookie|password|session)$"
    r"|(?:^|[-_])(?:pass|(?:key|secret|credential|webhook)s?)$"
)


def is_credential_name(name: str) -> bool:
    """Whether a header, URL parameter or variable has a secret's name, or one like "key".

    These are where credentials are put. In other data, see `Rules.is_secret_name`.
    """
    return bool(_CREDENTIAL.search(name)) or secrecy(name) >= Secrecy.IF_ODD
