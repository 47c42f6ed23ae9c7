import functools
import random

calls = 0


def scale():
    global calls
    calls += 1
    return 1 + calls / 50


def make_decay():
    value = 1.0

    def decay():
        nonlocal value
        value *= 0.97
        return value

    return decay


def remember(item, seen=[]):  # noqa: B006
    seen.append(item)
    remember.last = item
    return len(seen)


@functools.cache
def shared_generator():
    return random.Random(5)


shared_generator()
