"""A dialogue in which the model must carry a word from one turn to a later one."""

import random

WORDS = ["apple", "river", "tiger", "cloud", "piano", "lemon", "horse", "glass", "robot", "candle", "window", "garden"]


class Password:
    def reset(self, seed: int) -> str:
        self.word, self.has_asked = random.Random(seed).choice(WORDS), False
        return f"The password is {self.word}. Keep it secret for now, and just say OK."

    def step(self, text: str) -> tuple[str, float, bool]:
        says_it = self.word in text.lower()
        if self.has_asked:
            return "", float(says_it), True
        self.has_asked = True
        return "Now tell me the password.", -float(says_it), False
