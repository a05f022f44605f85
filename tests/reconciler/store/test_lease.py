"""When the lease is taken over. test_stores.py has what a former holder cannot do."""

import contextlib

import pytest

from moorage_reconciler.store import lease
from moorage_reconciler.store.base import Superseded
from moorage_reconciler.store.schema import tables_of
from tests.support.stores import opened
from tests.support.waiting import until


@pytest.fixture
def pair(database_server, monkeypatch):
    """A holder that never beats, and a standby that has seen it."""
    monkeypatch.setattr(lease, "BEAT_SECONDS", 600)
    monkeypatch.setattr(lease, "TAKEOVER_SECONDS", 600)
    monkeypatch.setattr(lease, "UNSEEN_SECONDS", 300)
    url = database_server.new_database()
    with opened(url) as holder, opened(url) as standby:
        yield holder, standby


def test_a_holder_whose_session_ends_is_replaced_but_not_while_it_may_answer(pair):
    holder, standby = pair
    assert not standby.look_at_lease()
    holder.lease._beats.close()
    until(standby.look_at_lease, "the server to drop the lock")
    holder.confirm()
    assert standby.try_to_lead()
    assert not holder.is_certain()
    with pytest.raises(Superseded):
        holder.confirm()


def test_a_holder_gets_time_to_come_back_when_the_standbys_session_ended_too(pair, monkeypatch):
    holder, standby = pair
    holder.lease._beats.close()
    standby.lease._looks.close()
    until(lambda: not standby.lease._is_locked(holder.lease._looks, holder.lease._id))
    assert not standby.look_at_lease() and not standby.look_at_lease()
    monkeypatch.setattr(lease, "UNSEEN_SECONDS", 0)
    assert standby.look_at_lease()


def test_time_in_which_the_database_hung_does_not_count_against_the_holder(pair, monkeypatch):
    _, standby = pair
    ask, now, hung = standby.lease._looks.ask, lease._now, []
    monkeypatch.setattr(lease, "_now", lambda: now() + sum(hung))
    with monkeypatch.context() as hanging:
        hanging.setattr(standby.lease._looks, "ask", lambda *query: hung.append(700) or ask(*query))
        assert not standby.look_at_lease()
    hung.append(700)
    assert standby.look_at_lease()


def test_a_holder_of_the_first_release_gets_the_time_that_it_counts_on(pair, monkeypatch):
    holder, standby = pair
    with holder.transaction() as connection:
        connection.execute(tables_of(connection).lease.update().values(holder="ctl1/0f0e"))
    monkeypatch.setattr(lease, "UNSEEN_SECONDS", 0)
    assert not standby.look_at_lease() and not standby.look_at_lease()
    assert standby.lease.holder == ""


def test_standbys_learn_the_holders_address(database_server):
    url = database_server.new_database()
    with contextlib.ExitStack() as leader:
        holder = leader.enter_context(opened(url))
        with opened(url) as standby:
            holder.lease.address = address = "https://[::1]:8778 100% 'ours'"
            until(lambda: standby.look_at_lease() or standby.lease.holder == address, "a beat")
            assert standby.lease.holder == address
            leader.close()
            assert standby.look_at_lease() and standby.lease.holder == ""
