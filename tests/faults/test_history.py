"""The checker passes what one ledger could have said, and names what it could not."""

import pytest

from tests.faults.history import History, Listing, Offer, Write, check


def kinds(story, stored=""):
    """Events are `WHAT WHO BEGAN ENDED OUTCOME`, on one provider with room for one."""
    history = History({"p": 1})
    for event in story.split(";"):
        what, who, began, ended, *outcome = event.split()
        times = (float(began), float(ended))
        if what == "list":
            history.listings.append(Listing("p", *times, frozenset(who.strip("-"))))
        elif what == "offer":
            history.offers.append(Offer(*times, frozenset(who.strip("-"))))
        else:
            done = {"yes": True, "no": False, "?": None}[outcome[0]]
            getattr(history, f"{what}s").append(Write(who, "p", *times, done))
    return {each.kind for each in check(history, {"p": frozenset(stored)})}


@pytest.mark.parametrize(
    ("story", "stored"),
    [
        ("claim a 1 2 yes; list a 3 4; offer - 3 4; claim b 5 6 no", "a"),
        ("claim a 1 2 yes; release a 3 4 yes; list - 5 6; offer p 5 6; claim b 7 8 yes", "b"),
        ("claim a 1 4 yes; list - 2 3; offer p 2 3", "a"),
        ("claim a 1 4 yes; list a 2 3; offer - 2 3", "a"),
        ("claim a 1 2 yes; release a 3 8 yes; claim b 4 5 yes", "b"),
        ("claim a 1 2 ?; list - 3 4", ""),
        ("claim a 1 2 ?; list - 3 4; release a 5 6 no; list a 7 8", "a"),
        ("claim a 1 2 yes; release a 3 4 ?; list a 5 6", "a"),
        ("claim a 1 2 yes; release a 3 4 ?; release a 5 6 no", ""),
    ],
)
def test_a_possible_history_passes(story, stored):
    assert kinds(story, stored) == set()


@pytest.mark.parametrize(
    ("story", "stored", "kind"),
    [
        ("claim a 1 2 yes", "", "lost write"),
        ("claim a 1 2 yes; release a 3 4 no", "", "lost write"),
        ("claim a 1 2 yes; release a 3 4 yes", "a", "lost write"),
        ("claim a 1 2 yes; release a 3 4 ?; release a 5 6 no", "a", "lost write"),
        ("claim a 1 2 ?; list a 3 4", "", "lost write"),
        ("claim a 1 2 ?; release a 3 4 no; list a 5 6", "", "lost write"),
        ("claim a 1 2 no", "a", "refused write"),
        ("claim a 1 2 no; list a 3 4", "", "refused write"),
        ("claim a 1 2 yes; list - 3 4", "a", "stale read"),
        ("claim a 1 2 yes; list - 3 4; release a 5 6 yes", "", "stale read"),
        ("claim a 1 2 yes; release a 3 4 yes; list a 5 6", "", "stale read"),
        ("claim a 1 2 yes; offer p 3 4", "a", "stale read"),
        ("claim a 1 2 yes; release a 3 4 yes; offer - 5 6", "", "stale read"),
        ("claim a 1 2 yes; claim b 3 4 yes", "ab", "double booking"),
        (
            "claim a 1 2 yes; claim b 1 2 yes; release a 3 4 yes; release b 3 4 yes",
            "",
            "double booking",
        ),
        ("claim a 1 2 ?; claim b 1 2 ?; list ab 3 4; release a 5 6 yes", "b", "double booking"),
    ],
)
def test_an_impossible_history_is_named(story, stored, kind):
    assert kinds(story, stored) == {kind}
