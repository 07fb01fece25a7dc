"""A dialogue of two turns, each of up to two tokens. The second is paid for answering what the first was told."""


def observation(first):
    return "b" if "a" in first else "cc"


def score(first, second):
    return 0.5 * first.count("c") + (1.0 if second[:1] == {"b": "a", "cc": "b"}[observation(first)] else 0.0)


class TwoTurns:
    def reset(self):
        self.first = None

    def step(self, text):
        if self.first is None:
            self.first = text
            return observation(text), 0.5 * text.count("c"), False
        return "", score(self.first, text) - 0.5 * self.first.count("c"), True
