import json

from hypothesis import example, given
from hypothesis import strategies as st

from prefixgate_gateway.http.encoding import encode, encode_in_pieces, open_object

TEXTS = st.text(st.characters() | st.sampled_from('"\\%\n\u2028é😀'))
VALUES = st.recursive(
    st.none() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | TEXTS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(TEXTS, inner, max_size=3),
    max_leaves=8,
)


@given(VALUES)
@example({"é\\": ["\ud800", 'é"é\\u00e9']})
def test_any_value_becomes_one_line_of_ascii_that_means_the_same(value):
    for data in (encode(value), b"".join(encode_in_pieces(value))):
        assert data.isascii() and len(data.decode().splitlines()) == 1
        assert json.loads(data) == json.loads(json.dumps(value))


def test_a_percent_sign_in_an_open_object_is_no_gap():
    pattern = open_object({"model": "100%d"}) + b'"index":%d}'
    assert json.loads(pattern % 7) == {"model": "100%d", "index": 7}
