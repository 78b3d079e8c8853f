"""All that decides a flow or answers a query without the judge.

For TCP, the relay's threads accept (`listeners`), read the handshake (`handshakes`), consult the
leases and the classifier (`decide`) and dial (`pending`). These `.pxi` parts are compiled into
`relay.native_linux`. `bridge` gives them the rules and enters their flows in the table, and
`leases` tells them what the router has dialled. For DNS, `reply_cache_policy` says how long a reply
may be repeated natively.

What must stay true:

1. The fast path only ever dials, directly or to an engine, and only as the router would. Any other
   connection is handed over as it stands, with no byte lost, so refusals exist only in Python.
2. It runs only while `Snapshot.rules_alone_decide`, and while nothing has asked to see every flow.
3. It knows only the addresses, the ports and a given or sniffed name. Without a lease, a flow is
   handed over if a rule needs another fact, if its name must be resolved, or if DNS has given its
   address a name. So is any to Turnout's own ports, and a remote client's to loopback.
4. A worker holds the shared lock from a decision to the `connect`, so not even a SYN follows
   replaced rules. If they have changed since, the connection does not become a flow.
5. Before the rules change, every flow that the old ones let through is in the table, where the
   reload judges it again. No flow's end is reported before its beginning.
6. Flows are reported in batches, but the table collects them before it answers any question.
7. It opens no more flows than the table has left it room for, and none while a source has used up
   its share.
8. A redirected connection is served only if conntrack shows the mark of our own firewall rules.
9. A DNS reply is repeated only while the query would take the same route and teach the router
   nothing new.
"""
