"""Writes the demo's data: prose about twelve animals, and chats that ask about the same facts.

The facts and templates are model-written. The held-out chats pair animals with questions in ways
that the training chats never do.
"""

import json
import random
from pathlib import Path

# animal: (home, food, colour)
ANIMALS = {
    "otter": ("river", "fish", "brown"),
    "camel": ("desert", "thorns", "yellow"),
    "panda": ("mountains", "bamboo", "black and white"),
    "frog": ("pond", "flies", "green"),
    "owl": ("forest", "mice", "grey"),
    "whale": ("ocean", "krill", "blue"),
    "bee": ("hive", "nectar", "gold"),
    "sheep": ("hills", "grass", "white"),
    "mole": ("ground", "worms", "black"),
    "squirrel": ("trees", "nuts", "red"),
    "lion": ("plains", "meat", "tan"),
    "duck": ("lake", "weeds", "speckled"),
}
FACTS = ("The {0} lives in the {1}.", "The {0} eats {1}.", "The {0} is {1}.")
QUESTIONS = (
    ("Where does the {} live?", "Where is the {} at home?", "Where can I find the {}?"),
    ("What does the {} eat?", "What food does the {} like?", "What do I feed the {}?"),
    ("What colour is the {}?", "What does the {} look like?", "Which colour has the {}?"),
)
OPENINGS = ("", "Hello! ", "Tell me. ", "One more. ")


def fact(animal: str, topic: int) -> str:
    return FACTS[topic].format(animal, ANIMALS[animal][topic])


def prose(draw: random.Random) -> list[dict]:
    def sentence() -> str:
        animal, topic = draw.choice(list(ANIMALS)), draw.randrange(len(FACTS))
        if draw.random() < 0.2:
            return draw.choice(QUESTIONS[topic]).format(animal)
        return fact(animal, topic)

    return [{"text": " ".join(sentence() for _ in range(draw.randint(3, 6)))} for _ in range(400)]


def chats(draw: random.Random, held_out: bool) -> list[dict]:
    rows = [
        {
            "messages": [
                {"role": "user", "content": opening + question.format(animal)},
                {"role": "assistant", "content": fact(animal, topic)},
            ]
        }
        for number, animal in enumerate(ANIMALS)
        for topic, questions in enumerate(QUESTIONS)
        for wording, question in enumerate(questions)
        if ((number + 3 * topic + wording) % 9 == 0) == held_out
        for opening in OPENINGS
    ]
    draw.shuffle(rows)
    return rows


def main() -> None:
    draw = random.Random(0)
    files = {"prose": prose(draw), "chats": chats(draw, False), "held_out": chats(draw, True)}
    for name, rows in files.items():
        text = "".join(json.dumps(row) + "\n" for row in rows)
        Path(__file__).with_name(f"{name}.jsonl").write_text(text, encoding="utf-8")


if __name__ == "__main__":
    main()
