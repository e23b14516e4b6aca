"""The command line refuses an option that is given twice, so a helper's defaults must give way to a test's flags."""


def with_defaults(flags, *defaults):
    """`defaults` are options, each followed by its value."""
    pairs = zip(defaults[::2], defaults[1::2], strict=True)
    return [word for pair in pairs if pair[0] not in flags for word in pair] + list(flags)
