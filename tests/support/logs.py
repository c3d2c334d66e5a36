"""Made-up logs of requests, of the shapes that applications send."""

import json
import random
import uuid
from datetime import UTC, datetime, timedelta

_VOCABULARY = (
    "account address agent answer basket billing card carrier change charge check claim confirm "
    "courier credit damaged delivery deposit discount exchange explain gift invoice item label "
    "late member message order parcel payment policy price promise receipt refund repair replace "
    "return review seller service shipping size stock store support the a of to for with when"
)
_WORDS = _VOCABULARY.split()
NAMES = [
    f"{first} {last}"
    for first in ("Amara", "Björn", "Chen", "Dolores", "Emeka", "Farah", "Goran", "Hana")
    for last in ("Ito", "Jansen", "Kowalski", "López", "Mensah")
]


def prose(seed, sentences):
    """Sentences of about 12 words, which no other seed shares."""
    rng = random.Random(f"prose {seed}")
    return " ".join(
        " ".join(rng.choices(_WORDS, k=rng.randrange(8, 16))).capitalize() + "."
        for _ in range(sentences)
    )


def chinese(seed, sentences):
    rng = random.Random(f"chinese {seed}")
    letters = "订单退款客户服务发票地址商品价格会员政策配送包裹支付问题回答确认"
    return "".join("".join(rng.choices(letters, k=14)) + "。" for _ in range(sentences))


RULES = prose("rules", 25)


def question(i):
    return prose(f"question {i}", 2)[:-1] + "?"


def moment(i):
    """Passes midnight early in a log."""
    return datetime(2026, 3, 31, 23, 50, tzinfo=UTC) + timedelta(seconds=67.3 * i)


def an_id(i):
    return str(uuid.UUID(int=random.Random(f"id {i}").getrandbits(128)))


def shuffled_json(i, **options):
    settings = [(word, {"limit": n, "note": prose(word, 1)}) for n, word in enumerate(_WORDS[:6])]
    random.Random(i).shuffle(settings)
    return json.dumps(dict(settings), **options)


def chat(*texts):
    """A system message, and then turns."""
    roles = ["system", *["user", "assistant"] * len(texts)]
    return {"messages": [{"role": r, "content": t} for r, t in zip(roles, texts, strict=False)]}


def turns(i, num_conversations=10):
    """The history and new question of request `i`, among interleaved conversations."""
    turn, conversation = divmod(i, num_conversations)
    return [prose((conversation, n), 2) for n in range(2 * turn + 1)]


def write(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path
