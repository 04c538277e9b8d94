"""Writes train.jsonl and test.jsonl: orders to a furniture shop, each with the JSON that an app wants from it.

The orders are made up from the lists below. Those of the test have wordings that the training lacks.
"""

import json
import random
from pathlib import Path

SYSTEM = "Extract the order."
ITEMS = ["chair", "table", "lamp", "desk", "rug", "stool", "sofa", "mirror", "bed", "clock", "basket", "towel"]
COLOURS = ["red", "blue", "green", "black", "white", "grey", "yellow", "brown"]
DAYS = ["Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday"]
NUMBERS = {2: "two", 3: "three", 4: "four", 5: "five", 6: "six", 8: "eight", 10: "ten", 12: "twelve"}

TRAIN_WORDINGS = [
    "Please send {count} {colour} {item}s on {day}.",
    "By {day} we need {count} {item}s in {colour}.",
    "{count} {item}s, {colour}, for {day}. Thanks!",
    "Do you have {colour} {item}s? I want {count} by {day}.",
    "Our café opens on {day} and lacks {count} {colour} {item}s.",
    "{day} works for me, so send the {item}s then: {count}, {colour}.",
    "Deliver on {day}: {item}s, {count} of them, all {colour}.",
]
TEST_WORDINGS = [
    "Could you bring {count} {colour} {item}s this {day}?",
    "{day} suits us for the {item}s. Make it {count}, in {colour}.",
    "I like the {colour} {item}s, so I'll take {count} on {day}.",
]


def example(draw: random.Random, wordings: list[str]) -> dict[str, object]:
    item = draw.choice(ITEMS)
    colour = draw.choice(COLOURS)
    count = draw.choice(list(NUMBERS))
    day = draw.choice(DAYS)
    written_count = draw.choice([count, NUMBERS[count]])
    request = draw.choice(wordings).format(item=item, colour=colour, count=written_count, day=day)
    answer = json.dumps({"item": item, "colour": colour, "count": count, "day": day})
    messages = [
        {"role": "system", "content": SYSTEM},
        {"role": "user", "content": request},
        {"role": "assistant", "content": answer},
    ]
    return {"messages": messages}


def write(name: str, examples: list[dict[str, object]]) -> None:
    lines = [json.dumps(each, ensure_ascii=False) + "\n" for each in examples]
    Path(name).write_text("".join(lines), encoding="utf-8")


if __name__ == "__main__":
    draw = random.Random(0)
    write("train.jsonl", [example(draw, TRAIN_WORDINGS) for _ in range(48)])
    write("test.jsonl", [example(draw, TEST_WORDINGS) for _ in range(12)])
