import pytest

from moorage_common.validation import problems
from moorage_common.wire.base import Name, Symbol, Uuid
from moorage_common.wire.enrolment import SecretHash
from moorage_common.wire.tokens import ProjectName


@pytest.mark.parametrize(
    ("kind", "words"),
    [
        (Name, "printable text"),
        (ProjectName | None, "printable text with no slash"),
        (Uuid, "a UUID in lower case"),
        (Symbol, "upper-case letters, digits and _"),
        (SecretHash, "64 hex digits in lower case"),
    ],
)
def test_a_pattern_is_said_in_words(kind, words):
    assert [each.message for each in problems("a\tb", kind)] == [f"expected {words}, got 'a\\tb'"]
