from pathlib import Path

import pytest

from dejarun.config.document import parse_document


@pytest.mark.parametrize(
    ("text", "quoted"),
    [
        ("says: Order #1042 is cancelled", '"Order #1042 is cancelled"'),
        ("args:\n  order_id: #1042\n  why: late", '"#1042"'),
        ("args:\n  orders:\n    - #1042\n    - A-1", '"#1042"'),
        ("never_says: posted to #général today", '"posted to #général today"'),
        ("judge: It names ticket #7.", '"It names ticket #7."'),
        ("channel: #alerts", '"#alerts"'),
        ("says: shipped # see #1042", None),
        ("says: shipped  #checked", None),
        ("says: ticket #A12 is closed", '"ticket #A12 is closed"'),
        ("says: join #support for help", '"join #support for help"'),
        ("says: Order # 1042", '"Order # 1042"'),
        ("says: 5\t#2 pencils", '"5\\t#2 pencils"'),
        ("says:\n  regex: Order #[0-9]+ is", '"Order #[0-9]+ is"'),
        ("says: shipped # 2 customers asked", None),
        ("says: your order  # 1042 was the fault", None),
        ("says: shipped ## as asked", None),
        ("judge:\n  model: small #the cheap one", None),
        ("says: 'Order' #1042", None),
        ("says: order#1042", None),
        ("args: #those that count\n  amount: 5 #euros", None),
        ("agent: shop:answer #main\nrepeat: 3 #5 was slow", None),
    ],
)
def test_a_value_that_a_hash_cut_short_is_refused_and_a_comment_is_not(text, quoted):
    problems = parse_document(text, Path("suite.yaml")).problems
    assert len(problems) == bool(quoted)
    assert not quoted or f"Put quotes around the value: {quoted}." in problems[0]
