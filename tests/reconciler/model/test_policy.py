import fnmatch

import pytest
from hypothesis import given
from hypothesis import strategies as st

from moorage_reconciler.model.errors import Invalid
from moorage_reconciler.model.fleet import finish
from moorage_reconciler.model.policy import (
    MEMBER,
    READER,
    Action,
    allows,
    allows_some,
    matches,
    parse_policy,
)


def statement(effect, actions, resources=("*",)):
    return {"effect": effect, "actions": list(actions), "resources": list(resources)}


@given(st.text("ab*", max_size=6), st.text("ab", max_size=6))
def test_patterns_match_as_globs_do(pattern, text):
    assert matches(pattern, text) == fnmatch.fnmatchcase(text, pattern)


def test_a_deny_wins_by_name_or_by_id():
    deny = statement("deny", ["compute:Delete*"], ["instance/db-*", "instance/42"])
    policy = finish(parse_policy({"statements": [deny, statement("allow", ["*"])]}))
    assert allows(policy, Action.DELETE_INSTANCE, "web-1", "41")
    assert not allows(policy, Action.DELETE_INSTANCE, "db-1", "41")
    assert not allows(policy, Action.DELETE_INSTANCE, "web-1", "42")
    assert allows(policy, Action.DELETE_GROUP, "db-1")
    assert allows_some(policy, Action.DELETE_INSTANCE)


def test_a_long_policy_gives_way_after_each_statement():
    assert len(list(parse_policy({"statements": [statement("allow", ["*"] * 100)] * 30}))) == 30


def test_a_reader_only_reads():
    allowed = {action.name.split("_")[0] for action in Action if allows_some(READER, action)}
    assert allowed == {"GET", "LIST"}


def findings(document):
    with pytest.raises(Invalid) as refusal:
        finish(parse_policy(document))
    return [(i["code"], i["statementIndex"], i["action"]) for i in refusal.value.body.issues]


def test_every_finding_is_listed_at_once():
    statements = [
        statement("allow", ["compute:CreateInstanse", "compute:GetInstance"]),
        statement("allow", ["compute:AdoptInstance"], ["placement-group/*"]),
        statement("permit", ["*"], ["host/h1"]),
    ]
    assert findings({"statements": statements, "statments": []}) == [
        ("INVALID_DOCUMENT", -1, None),
        ("UNKNOWN_ACTION", 0, "compute:CreateInstanse"),
        ("ACTION_NOT_APPLICABLE", 1, "compute:AdoptInstance"),
        ("INVALID_DOCUMENT", 2, None),
        ("INVALID_DOCUMENT", 2, None),
    ]


def test_a_malformed_action_hides_no_other_finding():
    document = {"statements": [statement("allow", [7, "compute:Nope", "compute:GetInstanse"])]}
    assert findings(document) == [
        ("INVALID_DOCUMENT", 0, None),
        ("UNKNOWN_ACTION", 0, "compute:Nope"),
        ("UNKNOWN_ACTION", 0, "compute:GetInstanse"),
    ]
    with pytest.raises(Invalid, match=r"Nope'; statement.*did you mean 'compute:GetInstance'"):
        finish(parse_policy(document))


@pytest.mark.parametrize("document", [None, [], {}, {"statements": []}, {"statements": "all"}])
def test_a_document_without_statements_is_refused(document):
    assert findings(document) == [("INVALID_DOCUMENT", -1, None)]


@pytest.mark.parametrize("names", [(), ("",), ("web", "42")])
def test_the_members_policy_is_decided_as_a_copy_of_it_is(names):
    copy = (*MEMBER,)
    assert copy is not MEMBER
    for action in Action:
        assert allows(MEMBER, action, *names) == allows(copy, action, *names)
        assert allows_some(MEMBER, action) == allows_some(copy, action)


def test_the_short_cut_for_members_gives_what_their_statement_says():
    spelt_out = MEMBER * 2
    for action in Action:
        assert allows_some(MEMBER, action) == allows_some(spelt_out, action)
        for names in [(), ("",), ("web", "an/id")]:
            assert allows(MEMBER, action, *names) == allows(spelt_out, action, *names)
