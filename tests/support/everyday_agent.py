"""The agent behind the fixtures trace-*-everyday.jsonl. Leave it as it is.

It handles values that earlier rules hid and today's leave, and the reverse.
"""

import dejarun

PROMPT = 'Pay with token: "USDC". Call +44 20 7946 0321. SESSION_ID=Zk83mQp2Lx90Ab4T. ops@shop.com'


@dejarun.tool(effect="read")
def account(number: str) -> dict:
    return {
        "last_name": "Varga",
        "phone": "+44 20 7946 0958",
        "prior_authorization": "required",
        "sessionid": "Hn5w8Tq2Lz7Rb4Kd",
        "note": "card 6217900012345678909, key glrt-Pw3Jc8Vy1Ne6Ug0Ax5Zs",
    }


@dejarun.tool(effect="read")
def quote(token: str = "USDC", credentials: str = "", note: str = "") -> str:
    return f"{token} for {note}"


@dejarun.agent(name="everyday", prompt=PROMPT)
def answer(cookie_jar: dict) -> list:
    found = account("K-1")
    is_known = found["sessionid"].startswith("Hn5") and cookie_jar["sessionid"].endswith("Qx7")
    return [
        quote("ETH", "MD, PhD", PROMPT),
        quote(note="Cookie: lang=en; sid=Vb72kQm9Xz41Lp\npassword=Kq81mZ&x7Lw02 it is"),
        quote("ETH", note=f"{found['note']}, Ms {found['last_name'].upper()}, {found['phone']}"),
        "known" if is_known else "unknown",
    ]
