"""The reward of the task in enumerable.py, in a file that can travel to other nodes by itself."""


def score(text):
    """The last letter's worth depends on the first, so credit has to pass between tokens."""
    return 2 + 0.4 * text.count("b") - 0.3 * text.count("c") + (len(text) > 1 and text[0] == text[-1])


def reward(completions, **_):
    return [score(text) for text in completions]
