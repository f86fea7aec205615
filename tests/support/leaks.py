"""A seeded generator of secrets, as names, spellings and carriers present them."""

import json
import shlex
import string
from random import Random
from typing import NamedTuple
from urllib.parse import quote
from xml.sax.saxutils import escape

OWNERS = "db smtp vault jira stripe carrier ci_job azure_openai redis admin pagerduty".split()  # noqa: SIM905
WORDS = [
    *("password", "passwd", "pass", "pwd", "secret", "token", "key", "api_key", "secret_key"),
    *("access_token", "private_key", "client_secret", "auth_token", "passphrase"),
]
SUFFIXES = ["", "", "", "", "_prod", "_2", "_base", "_staging", "_old"]
SIGNS = "!#$%&()*+,-./:;<=>?@[]^_{|}~"

# Each takes a name and a value. Those that quote it can hold any value.
QUOTING = {
    "JSON": lambda n, v: json.dumps({"host": "db", n: v}),
    "repr": lambda n, v: repr({n: v, "port": 5432}),
    ".env, quoted": lambda n, v: f'DEBUG=1\n{n.upper()}="{v}"\n',
    "shell export": lambda n, v: f"export {n.upper()}={shlex.quote(v)}",
    "shell prefix": lambda n, v: f"$ {n.upper()}={shlex.quote(v)} ./deploy --all",
    "declare": lambda n, v: f'declare -x {n.upper()}="{v}"',
    "YAML, quoted": lambda n, v: f"service:\n  {n}: '{v}'\n  port: 80\n",
    "YAML block": lambda n, v: f"service:\n  {n}: |\n    {v}\n  port: 80\n",
    "YAML pair": lambda n, v: f'env:\n  - name: {n.upper()}\n    value: "{v}"\n',
    "JSON pair": lambda n, v: json.dumps([{"Name": n.upper(), "Value": v}], indent=2),
    "TOML": lambda n, v: f'[service]\n{n} = "{v}"\n',
    "Python": lambda n, v: f"{n.upper()} = {v!r}",
    "Python, annotated": lambda n, v: f'    {n}: str = "{v}"',
    "Python, environ": lambda n, v: f'os.environ["{n.upper()}"] = "{v}"',
    "Python, keyword": lambda n, v: f'connect(host="db", {n}="{v}", port=1)',
    "JavaScript": lambda n, v: f"const {camel(n)} = '{v}';",
    "JavaScript object": lambda n, v: f"{{ user: 'app', {camel(n)}: '{v}' }}",
    "Go": lambda n, v: f'\t{camel(n)} := "{v}"',
    "Java": lambda n, v: f'private static final String {n.upper()} = "{v}";',
    "Rust": lambda n, v: f'const {n.upper()}: &str = "{v}";',
    "PHP": lambda n, v: f"'{n}' => '{v}',",
    "PHP define": lambda n, v: f"define('{n.upper()}', '{v}');",
    "Ruby": lambda n, v: f"ENV['{n.upper()}'] = '{v}'",
    "PowerShell": lambda n, v: f"$env:{n.upper()} = '{v}'",
    "Terraform": lambda n, v: f'  {n}   = "{v}"',
    "XML element": lambda n, v: f"<{camel(n)}>{escape(v)}</{camel(n)}>",
    "XML attribute": lambda n, v: f'<add key="{camel(n)}" value="{escape(v)}" />',
    "option": lambda n, v: f"tool --{n.replace('_', '-')} {shlex.quote(v)} -v",
    "option with =": lambda n, v: f"tool --{n.replace('_', '-')}={shlex.quote(v)} -v",
    "query": lambda n, v: f"GET https://api.test/v1?page=2&{n}={quote(v, safe='')}&lang=en",
    "Markdown, code": lambda n, v: f"- **{n}**: `{v}`",
    "URL": lambda n, v: f"postgres://app:{quote(v, safe='')}@db.internal:5432/shop",
}
# The value runs to the end of its line.
LINES = {
    ".env": lambda n, v: f"DEBUG=1\n{n.upper()}={v}\nPORT=80\n",
    "Compose": lambda n, v: f"environment:\n  - {n.upper()}={v}\n",
    "YAML": lambda n, v: f"service:\n  {n}: {v}\n  port: 80\n",
    "properties": lambda n, v: f"app.{n.replace('_', '.')}={v}\n",
    "INI": lambda n, v: f"[default]\n{n} = {v}\n",
    "Dockerfile": lambda n, v: f"ENV {n.upper()} {v}\n",
    "Markdown": lambda n, v: f"**{n.replace('_', ' ').title()}:** {v}\n",
    "header": lambda n, v: f"X-{n.replace('_', '-').title()}: {v}\r\nAccept: */*\r\n",
}
# Other text follows on the line, so only a value without signs is possible.
BARE = {
    "log line": lambda n, v: f"12:00:01 INFO connecting {n}={v} retries=3",
    "connection string": lambda n, v: f"Server=db;{n.title().replace('_', '')}={v};Encrypt=true",
    "Markdown table": lambda n, v: f"| {n.upper()} | {v} | prod |\n",
    "curl": lambda n, v: f"curl -s -u admin:{v} https://api.test/x",
    "mysql": lambda n, v: f"mysql -h db -u root -p{v} shop",
}


def each_line(prefix):
    return lambda text: "".join(
        f"{prefix.format(n)}{line}" for n, line in enumerate(text.splitlines(keepends=True), 7)
    )


CARRIERS = {
    "plain": lambda text: text,
    "in a result": lambda text: {"stdout": text, "code": 0},
    "as JSON text": lambda text: json.dumps({"stdout": text}),
    "as a repr": lambda text: repr({"stdout": text}),
    "as lines": lambda text: text.splitlines(keepends=True),
    "numbered": each_line("{:>4}\t"),
    "grep": each_line("conf/app.txt:{}:"),
    "quoted": each_line("> "),
    "diff": each_line("+"),
    "coloured": lambda text: text.replace("=", "\x1b[0m=\x1b[1;32m") + "\x1b[0m",
    "in prose": lambda text: f"Here is what I found:\n\n```\n{text}\n```\n\nShall I go on?",
}


class Leak(NamedTuple):
    spelling: str
    carrier: str
    value: object
    parts: list[str]  # of the secret; none may stay


def camel(name):
    first, *rest = name.split("_")
    return first + "".join(word.title() for word in rest)


def leaks(count, seed=0):
    random = Random(seed)

    def word(size):
        letters = random.choices(string.ascii_letters + string.digits, k=size - 3)
        sure = map(random.choice, (string.digits, string.ascii_uppercase, string.ascii_lowercase))
        return "".join(random.sample([*letters, *sure], size))

    spellings = [*(QUOTING | LINES | BARE).items()]
    for _ in range(count):
        name = f"{random.choice(OWNERS)}_{random.choice(WORDS)}{random.choice(SUFFIXES)}"
        (spelling, spell), (carrier, carry) = map(random.choice, (spellings, [*CARRIERS.items()]))
        parts = [word(random.choice([12, 20, 32, 44]))]
        if spelling not in BARE and random.random() < 0.5:
            parts = [word(8), word(random.choice([8, 12]))]
        secret = random.choice(SIGNS).join(parts)
        yield Leak(spelling, carrier, carry(spell(name, secret)), parts)
