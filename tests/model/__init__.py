"""A plain model of every merge rule, written from the rules and not from the engine.

It keeps all of a key's records and folds them again after each one, so it is slow and easy to
check by eye. It imports nothing from forebay.
"""
