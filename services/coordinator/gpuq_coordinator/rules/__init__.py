"""Every decision that the coordinator makes, with no I/O, clock or randomness.

A rule is a function `(state, now, ...)`. There are five layers, and each imports only those below it:

    events/      The entry points that change the state: on_submit, on_report, on_tick and others.
    views/       The entry points that only read it.
    scheduler/   Which job runs where.
    lifecycle/   How jobs, attempts and workers change state.
    model/       The records, and the tables that index them.

An event changes the State in memory and marks what it changed. The engine commits those changes to
etcd, and only then replies and dispatches.

Nothing here rents a machine: that is a Supplier's work (model/supplier.py).

A rule that needs a record from etcd raises NotInMemory, and is run again once the record has been
read, so it must ask before it changes anything. A rule that refuses a request raises a GpuqError.
Whatever it has changed by then is still committed, which is how a refused write gets counted.
"""
