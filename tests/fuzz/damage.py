"""Random damage to bytes, to JSON and to text."""

import math

_NUMBERS = [0, 1, 2, 3, 7, 127, 255, 256, 65535, 1 << 20, (1 << 31) - 1, 1 << 31, (1 << 32) - 1]
VALUES = [None, True, False, -1, 0, 1, 2, 3, 64, 1 << 31, 1 << 40, 1 << 70, 10**400, 0.5, 1e300, math.nan, math.inf]
VALUES += ["", "text", "image", "user", "é\0", "\ud800", [], [[]], [0, 0, 0], ["a"], [None], [{}], {}, {"a": 1}]


def damaged(data, random, regions=None):
    """With a few bytes or numbers changed inside the regions."""
    data = bytearray(data)
    for _ in range(random.choice([1, 1, 1, 2, 5])):
        at, kind = random.choice(random.choice(regions or [range(len(data))])), random.random()
        if kind < 0.4:
            data[at] ^= 1 << random.randrange(8)
        elif kind < 0.7:
            data[at] = random.randrange(256)
        else:
            at -= at % 4
            data[at : at + 4] = random.choice(_NUMBERS).to_bytes(4, "little")
    return data[: random.randrange(len(data))] if random.random() < 0.02 else data


def changed(value, random, values=VALUES):
    """JSON with one value replaced, dropped or repeated."""
    if not (isinstance(value, dict | list) and value) or random.random() < 0.1:
        return random.choice(values)
    copy, key = value.copy(), random.choice(list(value) if isinstance(value, dict) else range(len(value)))
    if (kind := random.random()) < 0.1:
        del copy[key]
    elif kind < 0.15 and isinstance(copy, list):
        copy.append(copy[key])
    else:
        copy[key] = changed(copy[key], random, values)
    return copy


def edited(text, random, scraps):
    """A text or bytes, with a few stretches dropped, repeated or replaced by scraps."""
    for _ in range(random.choice([1, 1, 2, 4])):
        start = random.randint(0, len(text))
        end = start + random.choice([0, 0, 1, 1, 3, 12, 60])
        middle = random.choice([text[:0], text[start:end] * 2, random.choice(scraps), random.choice(scraps)])
        text = text[:start] + middle + text[end:]
    return text[: random.randint(0, len(text))] if random.random() < 0.05 else text
