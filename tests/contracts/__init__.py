"""What the simulation's fakes must have in common with the real things.

Each case runs on both: in tests/sim/test_contracts.py, and in tests/integration/test_contracts.py.
"""


def cases_of(module):
    return [name for name in vars(module) if name.startswith("case_")]
