"""Runs untrusted work, such as compiling a client's constraint, in worker processes.

Validators and grammar engines are native code whose stack, memory and time depend on the input in
ways that no size limit bounds. A worker can be measured and killed, which a thread cannot.
"""
